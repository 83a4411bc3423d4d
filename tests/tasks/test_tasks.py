"""What holds for every task: it is inferred, its loss and its probe agree, and a cut is judged and recovered by it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from prune_kit import Pruner, prune
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.pruner import pruned_copy
from prune_kit.tasks.augmentation import Augmentation, augmented
from prune_kit.tasks.objective import Objective
from tests.helpers import Net, same_state
from tests.tasks.models import MODELS, bert, features, gpt, mlp, pictures, sentences

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")


def objective_for(model, batches, task=None):
    calls = [Example.for_model(model, batch) for batch in batches]
    return Objective(scratch_copy(model), calls, task), calls


def nudged(model, size):
    moved = scratch_copy(model)
    for weight in moved.parameters():
        weight += size * weight.abs().mean() * torch.randn_like(weight)
    return moved


@pytest.mark.parametrize("name", MODELS)
def test_the_task_is_inferred_and_its_residuals_square_to_its_loss(name):
    case = MODELS[name]
    model = scratch_copy(case.build())
    objective, (call, *_) = objective_for(model, [case.batch() for _ in range(4)])
    assert {task.name for task in objective.tasks} == {case.task}
    wanted = objective.observed(call).run(model)
    assert objective.loss(objective.observed(call, wanted).run(model), wanted) < 1e-6
    ours = objective.observed(call, wanted).run(nudged(model, 0.02))
    squares = sum(
        part.square().sum() for task, *pair in objective.pairs(ours, wanted) for part in task.residuals(*pair)
    )
    with torch.autocast("cpu"):
        mixed = objective.loss(ours, wanted)
    assert mixed == objective.loss(ours, wanted)
    assert squares > 0 and float(squares) == pytest.approx(float(objective.loss(ours, wanted)), rel=0.2)


RECOVERED = ["trained, many labels", "masks", "language model", "mean-pooled", "restorer"]


@pytest.mark.parametrize("name", [*RECOVERED, *(name for name in MODELS if MODELS[name].task == "detection")])
@pytest.mark.filterwarnings("error:The recovery stopped")
def test_a_cut_is_recovered_and_measured(name, device):
    case = MODELS[name]
    model, data = case.build().to(device).eval(), [case.batch() for _ in range(8)]
    drift = pruned_copy(model, data[0], data, sparsity=0.5, round_to=1, recover=6).drift
    assert 0 < drift["loss"] < 1 and drift["held_out"] and len(drift["outputs"]) == 1 + (name == "refined queries")
    for output in drift["outputs"]:
        assert output["task"] == case.task and output["value"] <= 1 and output["samples"] == drift["samples"]


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name].task == "detection"])
def test_a_detectors_loss_trains_every_layer(name):
    dense = scratch_copy(MODELS[name].build())
    objective, (call,) = objective_for(dense, [MODELS[name].batch()])
    student, wanted, losses = nudged(dense, 0.2).requires_grad_(), objective.observed(call).run(dense), []
    optimizer = torch.optim.Adam(student.parameters(), 5e-4)
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(objective.loss(objective.observed(call, wanted).call(student, *call.args), wanted))
        losses[-1].backward()
        optimizer.step()
    assert all(weight.grad.any() for weight in student.parameters()) and min(losses) < 0.9 * losses[0]


def test_layers_that_are_matrix_products_are_refitted_with_every_dimension():
    model, data = gpt().eval(), [sentences(32) for _ in range(4)]
    widths, mixed = (
        pruned_copy(model, data[0], data, keep_macs=0.8, recover=0, dimensions=dimensions).drift["loss"]
        for dimensions in (None, "all")
    )
    assert mixed <= 1.01 * widths


def names(model, batch, task=None):
    return [task.output for task in objective_for(model.eval(), [batch], task)[0].tasks]


def test_caches_losses_and_states_that_nobody_asked_for_are_no_outputs():
    batch = sentences()
    assert names(gpt(use_cache=True, output_hidden_states=True), batch | {"labels": batch["input_ids"]}) == ["logits"]
    assert names(gpt(), batch | {"output_hidden_states": True}) == ["logits", *(f"hidden_states.{n}" for n in range(3))]
    assert names(bert("BertModel"), batch) == ["last_hidden_state", "pooler_output"]

    def attend(net, x):
        query, key, value = net.a(x).view(len(x), 1, 2, 12).chunk(3, -1)
        return F.scaled_dot_product_attention(query, key, value).flatten(1), (key, value)

    assert names(Net(attend, a=mlp(24)), features()) == ["0"]


def two_heads():
    return Net(lambda net, x: {"kind": net.a(x), "size": net.b(x)}, a=mlp(3), b=mlp(2))


def test_a_dict_names_tasks_by_output_and_prune_says_what_it_inferred(capsys):
    prune(two_heads(), features(), [features()], keep_macs=0.5, recover=0, task={"kind": "classification"})
    said = capsys.readouterr().err
    assert "'size' as regression" in said and "task=" in said and "'kind' as" not in said
    assert "in 'kind', " in said and "top class" in said and "4 held-out samples" in said and "too few" in said
    prune(two_heads(), features(), [features()], keep_macs=0.5, recover=0, verbose=False)
    assert not any(capsys.readouterr())


def test_a_function_decides_what_is_kept():
    model, data = two_heads(), [features() for _ in range(8)]
    for kept, lost in (("a", "b"), ("b", "a")):
        key = {"a": "kind", "b": "size"}[kept]

        def loss(ours, dense, key=key):
            return F.mse_loss(ours[key], dense[key]) + 1e-6 * sum(F.mse_loss(ours[one], dense[one]) for one in dense)

        small = prune(model, data[0], data, sparsity=0.5, round_to=1, recover=2, task=loss)
        assert getattr(small, kept)[0].out_features > 2 * getattr(small, lost)[0].out_features


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("segmentaton", "task must be one of 'classification'"),
        ({"kinds": "classification"}, "'kinds', which the model lacks. Nearest: 'kind'"),
        ("detection", r"task='detection' needs .* 'kind' has shape \[\d+, 3\]"),
        (lambda ours, dense: ours["kind"], "must return a tensor with one number"),
        (lambda ours, dense: (ours["kind"] != dense["kind"]).float().mean(), "must be differentiable"),
    ],
)
def test_a_task_that_does_not_fit_is_refused_and_nothing_is_pruned(task, message):
    model = two_heads()
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        Pruner(model, features(), keep_macs=0.5, task=task).step(1.0, calibration=[features()])
    assert same_state(model, state)


def test_a_regressor_that_is_taken_for_a_classifier_is_not_ruined_in_silence():
    model, data = MODELS["pooled head"].build(), [pictures(64)]
    model[-1].bias.data += torch.linspace(-3, 3, 10)
    with pytest.warns(UserWarning, match="always the same one, and .* of the variance is kept"):
        drift = pruned_copy(model, data[0], data, sparsity=0.9, round_to=1, recover=0).drift
    assert drift["agreement"] == 1 and drift["outputs"][0]["value"] < 0.9


def test_a_model_with_only_integer_outputs_is_not_handed_over_in_silence():
    with pytest.warns(UserWarning, match="no float output"):
        prune(Net(lambda net, x: net.a(x).argmax(1), a=mlp(3)), features(), [features()], keep_macs=0.5)


def test_ties_among_picked_rows_do_not_refuse_a_right_shrink():
    def forward(net, x):
        # Only rounding, which follows the order of the sum, tells these scores apart.
        hidden = net.a(x).relu()
        return x[(net.b(hidden) + 100 - net.b(hidden.double().float() * 3) / 3)[:, 0].topk(200).indices]

    with pytest.warns(UserWarning, match="needs training"):
        small = prune(Net(forward, a=nn.Linear(8, 512), b=nn.Linear(512, 1)), 1e3 * torch.randn(4000, 8), sparsity=0.5)
    assert small.a.out_features == 256


@pytest.mark.parametrize("kind", Augmentation)
def test_only_images_are_augmented_and_a_pair_stays_aligned(kind):
    images, others = pictures(), (torch.randn(8, 64, 8, 8), torch.randn(8, 3, 100), torch.ones(8, 3, 8, 8).long())
    left, right, *rest = augmented(Example((images, 2 * images, *others)), kind, torch.Generator().manual_seed(0)).args
    assert left.shape == images.shape and not torch.allclose(left, images) and left.max() <= images.max()
    torch.testing.assert_close(right, 2 * left)
    assert all(one is other for one, other in zip(rest, others))


@pytest.mark.parametrize("kind", [Augmentation.FLIPS, Augmentation.CROPS])
@pytest.mark.parametrize("dtype", [torch.bool, torch.long])
def test_a_pixel_mask_follows_its_image(kind, dtype):
    mask = (torch.arange(32) < 20).expand(8, 32, 32)
    call = Example((mask[:, None].float().expand(8, 3, 32, 32),), {"pixel_mask": mask.to(dtype)})
    moved = augmented(call, kind, torch.Generator().manual_seed(0))
    assert moved.kwargs["pixel_mask"].dtype == dtype and not torch.equal(moved.kwargs["pixel_mask"].bool(), mask)
    assert torch.equal(moved.kwargs["pixel_mask"].bool(), moved.args[0][:, 0] > 0.5)
