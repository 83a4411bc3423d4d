"""All dimensions together: the choice among them, and what the result can do."""

import copy
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from prune_kit import Pruner, prune, report
from prune_kit.planning.channels import ChannelPruning
from prune_kit.pruner import pruned_copy
from prune_kit.recovery import repair
from prune_kit.recovery.distillation import Distillation
from prune_kit.runtimes.function import Function
from prune_kit.storage.models import load
from tests.dimensions.test_blocks import images, residual_net, timm_vit
from tests.helpers import macs, parameters, relative_error, same_state
from tests.latency.fakes import FakeDevice

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")
ALL = {"dimensions": "all", "recover": 0}
FORMATS = Path(__file__).parents[1] / "formats" / "earlier"


def smooth(count):
    return F.interpolate(torch.randn(count, 3, 2, 2), 32, mode="bilinear")


@pytest.mark.parametrize("data", [smooth, images])
def test_the_mix_is_no_worse_than_any_dimension_alone(data):
    model, batches = residual_net(), [data(24)]

    def loss(dimensions):
        engine = pruned_copy(model, images(1), batches, keep_macs=0.55, dimensions=dimensions, recover=0)
        assert macs(engine.model, x := images(1)) <= 0.55 * macs(model, x)
        assert engine.summary()["macs"]["kept"] == macs(engine.model, x)
        assert engine.summary()["params"]["kept"] == parameters(engine.model)
        return engine.drift["loss"]

    assert loss("all") <= 1.001 * min(map(loss, ("resolution", "blocks", "channels")))


def test_a_milder_resize_is_tried_while_thinner_layers_cost_less():
    model, data = residual_net(2, 32), [smooth(64)]
    for block in model[1:3]:  # half of the inner channels do nothing, which is not enough for the target
        block[0][1].weight.data[16:], block[0][1].bias.data[16:] = 0, 0
    options = {"keep_macs": 0.4, "dimensions": ["resolution", "channels"], "recover": 0, "ignore": "0"}

    def side(effort):
        sides = []
        small = prune(model, images(1), data, effort=effort, max_sparsity=0.5, **options)
        small[1].register_forward_pre_hook(lambda _, args: sides.append(args[0].shape[-1]))
        small(images(1))
        return sides[0]

    assert side("normal") > side("quick")


@pytest.mark.parametrize("dimensions", ["all", "resolution", ["blocks", "channels"]], ids=str)
def test_the_speedup_is_delivered_and_reported(dimensions):
    model, x, device = residual_net(width=32), images(1), FakeDevice()
    engine = pruned_copy(model, x, [smooth(16)], speedup=1.7, runtime=device, dimensions=dimensions, recover=0)
    delivered = device.exact(model, x) / device.exact(engine.model, x)
    # A whole block may overshoot, and wins all the same if it loses less.
    assert 1.7 <= delivered <= (1.1 if dimensions == "resolution" else 1.2) * 1.7 and engine.summary()[
        "speedup"
    ] == pytest.approx(delivered)
    with pytest.raises(ValueError, match="furthest reachable is speedup="):
        Pruner(model, x, speedup=1e5, runtime=device, dimensions=dimensions)


class Stripes(nn.Module):
    """Tells upright stripes from level ones, or with `period=0` light images from dark. Most channels do nothing."""

    def __init__(self, period):
        super().__init__()
        self.period, self.first, self.second = period, nn.Conv2d(1, 64, 2), nn.Conv2d(64, 2, 1)
        for tensor in self.parameters():
            tensor.data.zero_()
        filters = [[[1, -1], [0, 0]], [[1, 0], [-1, 0]]] if period else [[[1, 1], [1, 1]], [[-1, -1], [-1, -1]]]
        self.first.weight.data[:2, 0], self.second.weight.data[:, :2, 0, 0] = torch.tensor(filters), torch.eye(2)

    def forward(self, x):
        return 20 * self.second(self.first(x).relu()).mean((2, 3)) - 1

    def images(self, count):
        fine, coarse = (torch.rand(count, 1, 1, 1) for _ in range(2))
        if not self.period:
            return (fine - 0.5).expand(-1, 1, 32, 32).clone()
        line = torch.arange(32.0)
        return fine / 4 * (line % self.period) + coarse * (line[:, None] // 8 % 2) * 2


@pytest.mark.parametrize(("period", "effort", "scores"), [(0, "quick", False), (0, "normal", True), (2, "quick", True)])
def test_a_quick_timed_cut_scores_the_widths_only_if_a_resize_does_harm(period, effort, scores, monkeypatch):
    torch.manual_seed(0)
    model, scored, score = Stripes(period), [], ChannelPruning.scores
    monkeypatch.setattr(ChannelPruning, "scores", lambda *args: scored.append(True) or score(*args))
    x, device = model.images(400), FakeDevice()
    options = {"dimensions": ["resolution", "channels"], "task": "classification", "recover": 0, "effort": effort}
    small = prune(model, x[:1], [x], speedup=4, runtime=device, **options)
    assert bool(scored) == scores and device.exact(model, x) >= 4 * device.exact(small, x)
    assert torch.equal(small(x).argmax(1), model(x).argmax(1))


@pytest.mark.parametrize(("options", "trials"), [({}, 1), ({"recover": 200}, 4)])
def test_a_quick_cut_tries_one_learning_rate_unless_the_steps_are_given(options, trials, monkeypatch):
    lengths = []

    def train(self, start, steps, rate, checks):
        lengths.append(steps)
        return rate

    monkeypatch.setattr(Distillation, "_train", train)
    data = [smooth(512)]
    prune(residual_net(2, 8), images(1), data, keep_macs=0.5, dimensions="all", effort="quick", **options)
    assert lengths == [25] * trials  # no trial gains anything here, so no long run follows


def test_a_runtime_that_builds_slowly_is_asked_about_fewer_cuts(monkeypatch):
    def timed():
        def seconds(copy, x):
            seen.add(count := macs(copy, x))
            return count * 1e-9

        seen, options = set(), {"dimensions": ["blocks", "resolution"], "recover": 0}
        assert 2 * macs(prune(model, x, data, speedup=2, runtime=seconds, **options), x) <= macs(model, x)
        return len(seen)

    model, x, data = residual_net(width=8), images(1), [smooth(8)]
    usual = timed()
    monkeypatch.setattr(Function, "builds_slowly", True)
    assert timed() < usual <= 15


def deep_cut(model):
    """So deep that it takes every dimension."""
    reach = Pruner(model, images(1), keep_macs=1.0, round_to=4, dimensions=["blocks", "resolution"]).summary()["macs"]
    return {"keep_macs": 1.3 * reach["minimum"] / reach["dense"], "dimensions": ["blocks", "resolution"], "recover": 0}


def train(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("build", [residual_net, timm_vit])
@pytest.mark.parametrize("in_place", [False, True])
def test_training_goes_on_and_resumes(build, in_place, device):
    model, x = build().to(device).eval(), images(4).to(device)
    twin, options = copy.deepcopy(model), {"keep_macs": 0.05, "min_channels": 4, **ALL}
    pruner, optimizer = Pruner(model, x, **options), torch.optim.Adam(model.parameters())
    pruner.attach(optimizer)
    train(model, optimizer, x)
    for progress in (0.5, 1.0):
        pruner.step(progress, calibration=[smooth(16)] if progress < 1 else None)
        train(model, optimizer, x)
    assert pruner.summary()["resolution"]["kept"] < [32, 32] or any(b["removed"] for b in pruner.summary()["blocks"])
    masked = model(x)
    if in_place:
        pruner.shrink_in_place()
    assert relative_error(pruner.shrink()(x), masked) < 1e-3
    train(model, optimizer, x)
    resumed = Pruner(twin, x, **options)
    resumed.load_state_dict(pruner.state_dict())
    twin.load_state_dict(model.state_dict())
    assert resumed.summary() == pruner.summary() and same_state(resumed.shrink(), pruner.shrink().state_dict())
    with pytest.raises(ValueError, match="saved with dimensions="):
        Pruner(build(), x, keep_macs=0.9).load_state_dict(pruner.state_dict())


def test_the_result_compiles_exports_and_shows_in_the_report(tmp_path):
    model, x = timm_vit().eval(), images(2)
    pruner = Pruner(model, x, **deep_cut(model))
    pruner.step(1.0, calibration=[smooth(8)])
    small, summary = pruner.shrink(), pruner.summary()
    gone = [each["name"] for each in summary["blocks"] if each["removed"]]
    assert gone and summary["resolution"]["kept"] == [8, 8]
    torch.testing.assert_close(torch.compile(small, backend="aot_eager", fullgraph=True)(x), small(x))
    torch.testing.assert_close(torch.export.export(small, (x,)).module()(x), small(x))
    report(pruner, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert gone[0] in page and "8 × 8" in page and "held-out" in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dimensions": "depth"}, "one of 'channels'"),
        ({"dimensions": []}, "'all' or a list"),
        ({"dimensions": "all", "granularity": "weight"}, "needs granularity='channel'"),
        ({"recover": -1}, "recover must be a whole number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        prune(residual_net(), images(1), keep_macs=0.5, **options)


@pytest.mark.parametrize("build", [residual_net, timm_vit])
@pytest.mark.parametrize(
    "wrap", [lambda state: state, lambda state: {"pytorch-lightning_version": "2.6", "state_dict": state}]
)
def test_a_plain_state_dict_keeps_the_resize_and_the_removed_blocks(build, wrap, tmp_path):
    small = prune(model := build().eval(), images(1), [smooth(8)], **deep_cut(model))
    torch.save(wrap(nn.Sequential(small).state_dict()), tmp_path / "plain.pt")
    assert torch.equal(load(build().eval(), tmp_path / "plain.pt")(x := images(2)), small(x))


def tiny_vit():
    return timm.models.VisionTransformer(32, 8, num_classes=2, embed_dim=8, depth=2, num_heads=4, mlp_ratio=1).eval()


def test_a_file_and_a_state_of_format_2_still_load():
    x, expected = torch.linspace(-1, 1, 3072).view(1, 3, 32, 32), torch.load(FORMATS / "model-2-output.pt")
    torch.testing.assert_close(load(tiny_vit(), FORMATS / "model-2.pt")(x), expected)
    state, weights = torch.load(FORMATS / "pruner-2.pt")
    pruner = Pruner(model := tiny_vit(), x, keep_macs=state["options"]["keep_macs"], round_to=1, **ALL)
    pruner.load_state_dict(state)
    model.load_state_dict(weights)
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(pruner.shrink()(x), expected)


def test_at_a_quick_effort_only_the_chosen_cut_gets_a_full_one(monkeypatch):
    refits, refit = [], repair.refit
    monkeypatch.setattr(repair, "refit", lambda *args: refits.append(refit(*args)))
    model, x = residual_net(3, 8), images(1)
    options = {"dimensions": ["blocks", "channels"], "round_to": 1, "recover": 0, "effort": "quick"}
    small = prune(model, x, [smooth(16)], keep_macs=0.6, **options)
    assert len(refits) == 1 and macs(small, x) <= 0.6 * macs(model, x)


class Peak(nn.Module):
    """Scores the brightest spot, spread over all positions, so they grow as the image shrinks."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 8, 1), nn.Linear(8, 5, bias=False)

    def forward(self, x):
        features = self.conv(x)
        return self.head(features.amax((2, 3)) * 4096 / (features.shape[2] * features.shape[3]))


@pytest.mark.parametrize("ignore", [None, "head"])
def test_a_resize_leaves_a_classifier_as_sure_of_itself_as_it_was(ignore):
    model, x = Peak().eval(), smooth(32)
    options = {"dimensions": "resolution", "recover": 0, "ignore": ignore, "task": "classification"}
    small = prune(model, x[:1], [smooth(32)], keep_macs=0.5, **options)
    ratio = (small(x).std(1).mean() / model(x).std(1).mean()).item()
    assert ratio > 1.9 if ignore else ratio == pytest.approx(1, abs=0.05)


def test_a_resize_alone_gets_new_norms_and_leaves_the_dense_model_alone():
    model = residual_net(2, 8)
    state = copy.deepcopy(model.state_dict())
    small = prune(model, images(2), [smooth(32)], keep_macs=0.5, dimensions=["resolution"], recover=0)
    assert same_state(model, state) and not torch.equal(small[0][1].weight, model[0][1].weight)


def test_widths_that_all_stay_whole_are_listed_with_their_reasons():
    summary = Pruner(Peak(), images(1), keep_macs=0.5, ignore="conv", **ALL).summary()
    assert not summary["groups"] and any("ignore" in entry.get("remedy", "") for entry in summary["protected"])
