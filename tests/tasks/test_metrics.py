"""Each label-free metric, against an independent one."""

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torchmetrics.detection import MeanAveragePrecision

from prune_kit import prune
from prune_kit.model.copying import scratch_copy
from prune_kit.pruner import pruned_copy
from prune_kit.tasks.boxes import Detections, mean_average_precision
from prune_kit.tasks.detection import Detection
from prune_kit.tasks.drift import Meter
from tests.helpers import Net
from tests.tasks.models import MODELS, pictures, sentences
from tests.tasks.test_tasks import nudged, objective_for


def measured(name, size=0.3, task=None):
    """The metrics of a disturbed copy on two batches, the outputs of the two models, and the batches."""
    case = MODELS[name]
    dense, batches = scratch_copy(case.build()), [case.batch(), case.batch()]
    moved, (objective, calls) = nudged(dense, size), objective_for(dense, batches, task)
    meter = Meter(objective)
    for call in calls:
        meter.add(objective.observed(call).run(moved), objective.observed(call).run(dense), 8)
    outputs = [[call.run(model) for call in calls] for model in (moved, dense)]
    joined = [torch.cat([getattr(one, "logits", one) for one in each]) for each in outputs]
    found = meter.drift(held_out=True).outputs[0].metrics
    assert 0 < next(iter(found.values())) < 0.999
    return found, *joined, batches


def test_agreement():
    found, ours, dense, _ = measured("trained, ten classes")
    assert found["agreement"] == pytest.approx(metrics.accuracy_score(dense.argmax(1), ours.argmax(1)))
    found, ours, dense, _ = measured("trained, many labels")
    assert found["agreement"] == pytest.approx(metrics.f1_score(dense > 0, ours > 0, average="micro"))
    found, ours, dense, _ = measured("one logit")
    assert found["agreement"] == pytest.approx(metrics.accuracy_score(dense > 0, ours > 0))


def test_miou():
    found, ours, dense, _ = measured("masks", 0.1)
    ours, dense = ours.argmax(1).flatten(), dense.argmax(1).flatten()
    areas = torch.stack([((ours == label) | (dense == label)).sum() for label in range(6)])
    common = (areas > 1e-3 * (areas.sum() - areas.max())).nonzero()[:, 0]
    assert found["mIoU"] == pytest.approx(metrics.jaccard_score(dense, ours, labels=common, average="macro"))


def test_tokens_leave_out_the_padding():
    found, ours, dense, batches = measured("language model")
    real = torch.cat([batch["attention_mask"] for batch in batches]).bool()
    chances = [torch.distributions.Categorical(logits=logits[real]) for logits in (dense, ours)]
    assert found["kl"] == pytest.approx(torch.distributions.kl_divergence(*chances).mean().item(), rel=1e-4)
    assert found["agreement"] == pytest.approx(metrics.accuracy_score(dense[real].argmax(1), ours[real].argmax(1)))


def test_cosine_and_neighbours():
    found, ours, dense, _ = measured("unit vectors")
    near = [NearestNeighbors(metric="cosine").fit(rows).kneighbors(None, 5, False) for rows in (ours, dense)]
    assert found["neighbours"] == pytest.approx(sum(len({*one} & {*other}) for one, other in zip(*near)) / 5 / 64)
    assert found["cosine"] == pytest.approx(1 - metrics.pairwise.paired_cosine_distances(ours, dense).mean())


def test_explained_variance_is_of_the_change_that_a_restorer_makes():
    found, ours, dense, _ = measured("trained regressor", 0.1)
    assert found["explained variance"] == pytest.approx(metrics.r2_score(dense, ours), abs=1e-4)
    found, ours, dense, batches = measured("restorer", 0.2)
    ours, dense = ((images - torch.cat(batches)).movedim(1, -1).flatten(0, 2) for images in (ours, dense))
    assert found["explained variance"] == pytest.approx(metrics.r2_score(dense, ours), abs=0.03)


def test_a_restorer_that_lost_its_effect_warns_with_how_much():
    model, data = MODELS["restorer"].build(), torch.randn(32, 3, 16, 16)
    with pytest.warns(UserWarning, match=r"[5-9]\d\.\d% of the effect that the dense model has on its input is lost"):
        prune(model, data[:1], [data], sparsity=0.9, round_to=1, recover=0)


def test_map():
    def image():
        corners = 100 * torch.rand(30, 2)
        dense = Detections(
            torch.cat([corners, corners + 10 + 30 * torch.rand(30, 2)], 1), torch.rand(30), torch.randint(3, (30,))
        )
        scores = (dense.scores + 0.2 * torch.randn(30)).sigmoid()
        return Detections(dense.boxes + 1.5 * torch.randn(30, 4), scores, dense.labels).best(), dense.best()

    ours, dense = zip(*(image() for _ in range(6)))
    reference = MeanAveragePrecision()
    true = [one.where(one.scores >= 0.5) for one in dense]
    reference.update(*([dict(zip(("boxes", "scores", "labels"), one)) for one in side] for side in (ours, true)))
    # COCO reads the curve at 101 points, after it has filled the dips.
    assert mean_average_precision(ours, dense)[0] == pytest.approx(reference.compute()["map"].item(), abs=0.03)
    assert mean_average_precision(dense, dense) == pytest.approx((1, 1))


def test_the_order_of_queries_is_free():
    dense = scratch_copy(MODELS["queries"].build())
    objective, (call,) = objective_for(dense, [pictures()])
    reordered = Net(lambda net, x: {key: rows.flip(1) for key, rows in net.a(x).items()}, a=dense)
    assert objective.loss(*(objective.observed(call).run(model) for model in (reordered, dense))) < 1e-5


def test_a_small_class_counts_for_more_than_its_area():
    logits = 4.0 * F.one_hot((torch.arange(400) < 4).long(), 2).T.view(1, 2, 20, 20)
    objective, _ = objective_for(Net(lambda net, x: net.a(x), a=torch.nn.Identity()), [logits], "segmentation")
    (task,), wanted = objective.tasks, logits.flatten(2)
    small, large = (task.loss(wanted.index_fill(2, torch.tensor(pixel), 0), wanted) for pixel in (0, 399))
    assert small / large == pytest.approx(99**0.5, rel=1e-3)


def metrics_of(dense, other, batches, task=None):
    objective, calls = objective_for(dense, batches, task)
    meter = Meter(objective)
    for call in calls:
        meter.add(objective.observed(call).run(other), objective.observed(call).run(dense), 1)
    return meter.drift(held_out=True).outputs[0]


def test_losing_every_small_object_is_not_hidden_by_the_background():
    logits = torch.zeros(1, 3, 64, 64)
    logits[:, 0], logits[:, 1, 0, 0], logits[:, 2, 9, 9] = 1, 2, 2
    blind = Net(lambda net, x: x.clamp_max(1))
    assert metrics_of(nn.Identity(), blind, [logits], "segmentation").value == pytest.approx(1 / 3, abs=0.01)


def test_a_language_model_with_several_likely_tokens_still_picks_one():
    model = Net(lambda net, ids: 4 * net.a(ids) - 4, a=nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50)))
    shifted = Net(lambda net, ids: net.a(ids) + 3, a=model)
    found = metrics_of(model, shifted, [sentences()["input_ids"]])
    assert found.task == "tokens" and found.metrics == pytest.approx({"agreement": 1, "kl": 0}, abs=1e-5)


def test_explained_variance_covers_signals_of_every_length():
    batches = [torch.randn(64, 20), torch.randn(64, 30)]
    found = metrics_of(nn.Identity(), Net(lambda net, x: x * (x.shape[1] == 20)), batches, "regression")
    assert found.value == pytest.approx(0.4, abs=0.06)


def test_an_unsure_detector_is_not_judged_by_its_one_best_box():
    dense = Detections(torch.tensor([[0.0, 0, 1, 1], [2, 2, 3, 3]]), torch.tensor([0.3, 0.29]), torch.zeros(2).long())
    assert mean_average_precision([dense._replace(scores=torch.tensor([0.28, 0.29]))], [dense]) == (1, 1)


def test_a_detector_that_finds_nothing_claims_no_boxes():
    model = Net(lambda net, x: [{"boxes": x.flatten()[:0].view(0, 4), "scores": x.flatten()[:0]}])
    assert "finds no object" in metrics_of(model, model, [pictures(1)]).text


def test_objects_with_masks_are_judged_by_their_masks():
    def image(shift):
        corners, pixels = torch.arange(6)[:, None] * 10.0 + torch.tensor([0, 0, 9, 9]), torch.arange(64)
        sides = (pixels >= corners[:, :1]) & (pixels < corners[:, 2:3])
        masks = sides[:, :, None] & (sides & (pixels >= corners[:, :1] + shift * torch.arange(6)[:, None]))[:, None]
        return {"boxes": corners, "scores": torch.linspace(0.9, 0.6, 6), "labels": torch.ones(6).long(), "masks": masks}

    def detector(shift):
        return Net(lambda net, x: [image(shift) | {"masks": image(shift)["masks"][:, None].float()}], a=nn.Linear(1, 1))

    objective, (call,) = objective_for(detector(0), [pictures(1)])
    (meter := Meter(objective)).add(*(objective.observed(call).run(detector(shift)) for shift in (1, 0)), 1)
    found, wanted = meter.drift(held_out=True).worst, MeanAveragePrecision(iou_type="segm")([image(1)], [image(0)])
    assert found.metric == "mask mAP" and found.text.startswith("the masks")
    assert found.value == pytest.approx(wanted["map"].item(), abs=0.01) and found.value < 0.7


def surer_on_large_images(net, x):
    """A smaller image lowers all its scores alike, which the loss minds and the mAP does not."""
    pooled = (maps := net.body(x)).mean((2, 3))
    logits = net.classes(pooled)[:, None] * 20 + maps.shape[-1] / 2 - 12
    boxes = (0.1 * torch.ones(4)).index_fill(0, torch.arange(2), 0.5) + 0.1 * (8 * net.boxes(pooled)).tanh()
    return {"logits": torch.cat([logits, 0 * logits], 2), "pred_boxes": boxes.clamp(0.02, 1)[:, None]}


@pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")
@pytest.mark.parametrize(("dimensions", "recover"), [(["resolution", "channels"], 0), (["resolution"], 60)])
def test_a_detector_does_not_trade_its_map_for_a_lower_loss(dimensions, recover, monkeypatch):
    def drift():
        torch.manual_seed(0)
        layers = {"body": nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU()), "classes": nn.Linear(32, 1)}
        model = Net(surer_on_large_images, **layers, boxes=nn.Linear(32, 4)).eval()
        x = torch.randn(256, 3, 1, 1).repeat(1, 1, 32, 32)
        options = {"keep_macs": 0.3, "dimensions": dimensions, "recover": recover, "round_to": 1, "min_channels": 1}
        return pruned_copy(model, x[:1], [x], **options).drift

    by_metric = drift()
    monkeypatch.setattr(Detection, "metric_decides", False)
    by_loss = drift()
    assert by_loss["loss"] < by_metric["loss"]
    assert by_loss["outputs"][0]["value"] < 0.95 and by_metric["outputs"][0]["value"] == pytest.approx(1)
