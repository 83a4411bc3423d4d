"""A decoder whose last stages stay at a lower resolution."""

import copy

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from prune_kit import Pruner, export, load, prune, save, search
from prune_kit.planning import planner
from prune_kit.reporting.text import describe_cut
from prune_kit.surgery.low_resolution import LowResolution
from tests.dimensions.models import ENLARGEMENTS, UNet, smooth
from tests.helpers import Net, conv, macs, randomise_norms, relative_error
from tests.planning.test_planner import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")
UPSAMPLING = {"dimensions": ["upsampling"], "recover": 0, "verbose": False}


class Written(TorchDispatchMode):
    """The shapes of the maps that a forward makes. Their size is also a clock that nothing disturbs."""

    def __init__(self, model, *inputs):
        super().__init__()
        self.shapes = []
        with torch.no_grad(), self:
            model(*inputs)
        self.seconds = 1e-9 * sum(shape.numel() for shape in self.shapes)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.shapes += [result.shape] if isinstance(result, torch.Tensor) and result.ndim == 4 else []
        return result


def by_hand(model, x, factor):
    maps = model.encode(x)
    y = maps[2]
    for up, skip in zip(model.ups, maps[1::-1]):
        large = up.enlarge(y) if isinstance(up.enlarge, nn.Module) else up.enlarge(y, skip)
        if skip.shape[2] > x.shape[2] // factor:
            is_learnt = isinstance(up.enlarge, nn.ConvTranspose2d | nn.Sequential)
            large, skip = F.avg_pool2d(large, 2) if is_learnt else y, F.adaptive_avg_pool2d(skip, y.shape[2:])
        y = up.layer(large + skip if up.adds else torch.cat([large, skip], 1))
    return F.interpolate(model.head(y), x.shape[2:], mode="bilinear")


@pytest.mark.parametrize("enlargement", ENLARGEMENTS)
@pytest.mark.parametrize(("factor", "adds"), [(2, False), (4, True)])
def test_it_equals_the_decoder_written_by_hand_and_never_makes_the_large_map(enlargement, factor, adds, tmp_path):
    dense = randomise_norms(UNet(enlargement, adds)).eval()
    reach = Pruner(dense, smooth(1), keep_macs=1.0, dimensions="upsampling").summary()["macs"]
    keep = 0.9 if factor == 2 else 1.001 * reach["minimum"] / reach["dense"]
    pruner = Pruner(copy.deepcopy(dense), smooth(1), keep_macs=keep, dimensions="upsampling", recover=0)
    pruner.step(1.0, calibration=[smooth(4)])
    small, x = pruner.shrink(), smooth(2, 24, 40)
    assert pruner.summary()["upsampling"] == {"factor": factor, "maximum": 4}
    assert f"stops at 1/{factor}" in " ".join(describe_cut(pruner.summary()))
    assert type(small) is UNet and relative_error(small(x), by_hand(dense, x, factor)) < 1e-5
    of_the_encoder = Written(dense.encode, x).shapes.count((2, 8, 24, 40))
    large = [shape for shape in Written(small, x).shapes if shape[2:] == (24, 40)]
    assert large == [(2, 8, 24, 40)] * of_the_encoder + [(2, 5, 24, 40)]
    save(small, tmp_path / "small.safetensors")
    assert torch.equal(load(UNet(enlargement, adds), tmp_path / "small.safetensors").eval()(x), small(x))
    small.train()(x).square().mean().backward()
    assert all(weight.grad is not None for weight in small.parameters())


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (4, 2, 1), (4, 4, 0), (8, 4, 2), (3, 3, 0)])
def test_a_transposed_conv_gives_the_average_of_each_cell(size, stride, padding):
    up, x = nn.ConvTranspose2d(4, 6, size, stride, padding, groups=2), torch.randn(2, 4, 5, 7)
    with LowResolution(5, 7):
        small = up(x)
    torch.testing.assert_close(small, F.avg_pool2d(up(x), stride))


@pytest.mark.parametrize(("enlargement", "adds"), list(zip(ENLARGEMENTS, [False, True] * 3)))
def test_a_mix_with_a_resize_enlarges_once_and_compiles(enlargement, adds):
    dense, x = UNet(enlargement, adds).eval(), smooth(2)
    both = {"dimensions": ["resolution", "upsampling"]}
    reach = Pruner(dense, x, keep_macs=1.0, **both).summary()["macs"]
    small = prune(dense, x, [smooth(4)], keep_macs=1.5 * reach["minimum"] / reach["dense"], **UPSAMPLING | both)
    assert [shape[2] for shape in Written(small, x).shapes if shape[1] == 5] in ([2, 32], [3, 32], [4, 32])
    torch.compiler.reset()
    for other in (torch.compile(small, backend="eager", fullgraph=True), torch.export.export(small, (x,)).module()):
        torch.testing.assert_close(other(x), small(x))


def pyramid(merge, bins=(1, 2, 3)):
    """As in PSPNet and FPN, maps of several sizes are enlarged to meet, down to one of a single pixel."""

    def forward(net, x):
        y = net.first(x)
        maps = [F.interpolate(net.inner(F.adaptive_avg_pool2d(y, side)), y.shape[2:], mode="bilinear") for side in bins]
        join = {"cat": lambda xs: torch.cat(xs, 1), "stack": lambda xs: torch.stack(xs).sum(0), "add": sum}[merge]
        merged = join([y, *maps])
        return F.interpolate(net.last(merged), x.shape[2:], mode="bilinear")

    width = 8 * (1 + len(bins)) if merge == "cat" else 8
    return Net(forward, first=conv(3, 8, stride=2), inner=nn.Conv2d(8, 8, 1), last=conv(width, 5)).eval()


@pytest.mark.parametrize("merge", ["cat", "stack", "add"])
def test_the_deepest_mix_of_a_pyramid_takes_any_size(merge):
    dense, both = pyramid(merge), {"dimensions": ["resolution", "upsampling"]}
    reach = Pruner(dense, smooth(1, 64), keep_macs=1.0, **both).summary()["macs"]
    keep = 1.001 * reach["minimum"] / reach["dense"]
    pruner = Pruner(copy.deepcopy(dense), smooth(1, 64), keep_macs=keep, recover=0, **both)
    pruner.step(1.0, calibration=[smooth(4, 64)])
    summary, small = pruner.summary(), pruner.shrink()
    assert summary["upsampling"]["factor"] > 1 and summary["resolution"]["kept"] != [64, 64]
    for x in (smooth(2, 64), smooth(2, 32, 200), smooth(2, 200, 32)):
        assert small(x).shape == dense(x).shape
    torch.compiler.reset()
    for other in (torch.compile(small, backend="eager", fullgraph=True), torch.export.export(small, (x,)).module()):
        torch.testing.assert_close(other(x), small(x))


def test_a_square_bin_does_not_pool_a_wide_map_down_to_its_own_width():
    dense, x = pyramid("cat", bins=[3]), smooth(1, 16, 48)
    with LowResolution(4, 12):
        small = dense(x)
    y = dense.first(x)
    large = F.interpolate(dense.inner(F.adaptive_avg_pool2d(y, 3)), (4, 12), mode="bilinear")
    torch.testing.assert_close(small, dense.last(torch.cat([F.avg_pool2d(y, 2), large], 1)))


@pytest.mark.parametrize(
    "target", [{"keep_macs": 0.1}, {"speedup": 2.1, "runtime": lambda *call: Written(*call).seconds}]
)
def test_a_mix_that_is_too_small_for_the_models_own_code_is_left_out(target):
    """Each dimension alone leaves 16 pixels or more for the reflection, which needs 8."""

    def forward(net, x):
        y = F.interpolate(net.first(x), scale_factor=4)
        return net.last(F.pad(y, (7,) * 4, "reflect"))

    dense, x = Net(forward, first=conv(3, 4, stride=4), last=nn.Conv2d(4, 5, 15)).eval(), smooth(1, 64)
    small = prune(dense, x, [smooth(4, 64)], **UPSAMPLING | target | {"dimensions": ["resolution", "upsampling"]})
    assert small(x).shape == dense(x).shape and macs(small, x) < 0.3 * macs(dense, x)


def test_mixes_that_look_bad_before_recovery_are_tried(monkeypatch):
    tried, final_rank = [], planner.Planner._final_rank
    monkeypatch.setattr(planner.Planner, "_final_rank", lambda own, one: tried.append(one) or final_rank(own, one))
    dense, x = UNet("function").eval(), smooth(1, 64)
    options = UPSAMPLING | {"dimensions": ["resolution", "upsampling"], "recover": 1}
    small = prune(dense, x, [smooth(16, 64)], speedup=3, runtime=lambda *call: Written(*call).seconds, **options)
    assert Written(dense, x).seconds >= 3 * Written(small, x).seconds
    assert {frozenset(dict(one.choice.levels)) for one in tried} == {
        frozenset(["resolution"]),
        frozenset(["resolution", "upsampling"]),
    }


def test_a_search_names_it_beside_the_plain_resize():
    options = {"runtime": lambda *call: Written(*call).seconds, "recover": 0, "speedups": [1.3]}
    found = search(UNet().eval(), smooth(1), [smooth(16)], dimensions=["upsampling"], **options)
    assert [point.cut for point in found.points] == ["", "last stages at 1/2 of their size"]


def with_a_second_head(net, x):
    y = net.last(F.interpolate(net.first(x), scale_factor=2))
    return {"out": y, "aux": y[:, :1], "size": y.mean()} if net.training else {"out": y, "labels": y.argmax(1)}


def test_label_maps_and_outputs_of_training_keep_their_size():
    dense, x = Net(with_a_second_head, first=conv(3, 4, stride=2), last=conv(4, 9)).eval(), smooth(2, 30, 21)
    small = prune(dense, smooth(1), [smooth(4)], keep_macs=0.5, **UPSAMPLING)
    for training in (False, True):
        ours, theirs = (model.train(training)(x) for model in (small, dense))
        assert [(one.shape, one.dtype) for one in ours.values()] == [(one.shape, one.dtype) for one in theirs.values()]


def test_a_second_cut_goes_further():
    dense, x = UNet().eval(), smooth(1)
    small = prune(dense, x, [smooth(4)], keep_macs=0.9, **UPSAMPLING)
    smaller = prune(small, x, [smooth(4)], keep_macs=0.9, **UPSAMPLING)
    assert macs(smaller, x) < 0.9 * macs(small, x) and relative_error(smaller(x), by_hand(dense, x, 4)) < 1e-5


def cropping(net, x):
    y = F.interpolate(net.first(x), scale_factor=2)
    return net.last(y + x[:, :, : y.shape[2], : y.shape[3]])


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda net, x: F.interpolate(net.last(net.first(x)), scale_factor=2), "no layer works on an enlarged map"),
        (lambda net, x: net.last(net.first(F.interpolate(x, scale_factor=2))), "no layer works on an enlarged map"),
        (lambda net, x: net.last(F.interpolate(net.first(x), scale_factor=2)).mean((2, 3)), "returns no map"),
        (cropping, "padded or cropped"),
    ],
)
def test_where_it_cannot_be_cut_it_says_why(forward, reason):
    with pytest.raises(ValueError, match=f"(?s)nothing to prune.*upsampling: .*{reason}"):
        prune(
            Net(forward, first=conv(3, 3, stride=2), last=conv(3, 2)),
            smooth(1),
            [smooth(4)],
            keep_macs=0.9,
            **UPSAMPLING,
        )


def mixed(enlargement):
    options = UPSAMPLING | {"dimensions": ["resolution", "upsampling"]}
    return prune(UNet(enlargement).eval(), smooth(1), [smooth(4)], keep_macs=0.03, **options)


@pytest.mark.parametrize(("enlargement", "suffix"), [("transposed", "onnx"), ("function", "pt2")])
def test_an_exported_file_is_the_small_model(enlargement, suffix, tmp_path):
    small, x = mixed(enlargement), smooth(3)
    export(small, smooth(2), path := tmp_path / f"small.{suffix}")
    if suffix == "onnx":
        found = torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0])
    else:
        found = torch.export.load(path).module()(x)
    assert relative_error(found, small(x)) < 1e-4


def test_a_file_and_a_state_of_format_3_still_load():
    x, expected = torch.linspace(-1, 1, 1536).view(1, 3, 16, 32), torch.load(FORMATS / "model-3-output.pt")
    pickled = torch.load(FORMATS / "model-3.pickle", weights_only=False)
    state, weights = torch.load(FORMATS / "pruner-3.pt")
    pruner = Pruner(model := UNet("padded").eval(), smooth(1), keep_macs=0.03, dimensions=["resolution", "upsampling"])
    pruner.load_state_dict(state)
    model.load_state_dict(weights)
    for small in (load(UNet("padded").eval(), FORMATS / "model-3.pt"), pickled, pruner.shrink()):
        torch.testing.assert_close(small(x), expected)


@pytest.mark.parametrize("enlargement", ["transposed", "shuffle"])
def test_a_mix_with_channels_is_counted_truly_and_equals_the_masked_model(enlargement):
    masked, x = UNet(enlargement).eval(), smooth(1)
    options = {"dimensions": ["upsampling", "channels"], "round_to": 1, "min_channels": 4, "recover": 1}
    pruner = Pruner(masked, x, keep_macs=0.14, **options)
    pruner.step(1.0, calibration=[smooth(8)])
    small, summary = pruner.shrink(), pruner.summary()
    assert summary["upsampling"]["factor"] > 1 and summary["sparsity"] > 0
    assert summary["macs"]["kept"] == macs(small, x) and relative_error(small(x), masked(x)) < 1e-5
