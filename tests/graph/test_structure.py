"""One small network for each way in which channels are coupled."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils import prune as torch_prune
from torchvision.ops import FrozenBatchNorm2d

import prune_kit
from prune_kit.graph.call import RULES
from tests.helpers import Net, block, conv, macs, relative_error, shrunk


def between(middle, width=16, after=None, **parts):
    """conv a, the op under test, conv b, and an output layer, so that b can be pruned whatever happens to a."""
    layers = {"a": conv(3, width), "b": conv(after or width, 16), "out": conv(16, 2)}
    return Net(lambda net, x: net.out(net.b(middle(net, net.a(x))).relu()), **layers, **parts)


def through(module, width=16, after=None):
    return between(lambda net, x: net.op(x), width, after, op=module)


PASSING = {
    "norm with a shift": lambda: through(nn.BatchNorm2d(16)),
    "norm without affine": lambda: through(nn.BatchNorm2d(16, affine=False)),
    "frozen norm": lambda: through(FrozenBatchNorm2d(16)),
    "instance norm": lambda: through(nn.InstanceNorm2d(16, affine=True, track_running_stats=True)),
    "f(0) is not 0": lambda: through(nn.Sequential(nn.Sigmoid(), nn.Softplus())),
    "per-channel PReLU": lambda: through(nn.PReLU(16)),
    "shared PReLU": lambda: through(nn.PReLU()),
    "bare scale": lambda: between(lambda net, x: x * net.scale, scale=nn.Parameter(torch.rand(16, 1, 1))),
    "indexed bare shift": lambda: between(
        lambda net, x: x + net.s[None, :, None, None], s=nn.Parameter(torch.rand(16))
    ),
    "channels last scale": lambda: between(
        lambda net, x: (x.permute(0, 2, 3, 1) * net.scale).movedim(-1, 1), scale=nn.Parameter(torch.rand(16))
    ),
    "tokens": lambda: between(lambda net, x: x.flatten(2).transpose(1, 2).mT.unflatten(2, x.shape[2:])),
    "pool, pad, resample": lambda: through(
        nn.Sequential(nn.MaxPool2d(2), nn.ReflectionPad2d(1), nn.Upsample(scale_factor=2.0), nn.Dropout2d())
    ),
    "spatial softmax": lambda: between(lambda net, x: x.softmax(-1).flip(2).roll(1, 3)[:, :, 1:, ::2]),
    "spatial statistics": lambda: between(lambda net, x: x - x.mean((2, 3), keepdim=True) + x.amax(2)[:, :, None]),
    "spatial norm": lambda: between(lambda net, x: x / (x.norm(2, (2, 3), keepdim=True) + 1e-3)),
    "stack and sum": lambda: between(lambda net, x: torch.stack([x, x.relu()], 1).sum(1)),
    "repeat": lambda: between(lambda net, x: x.repeat(1, 2, 1, 1), after=32),
    "chunk": lambda: between(lambda net, x: torch.mul(*x.chunk(2, 1)), after=8),
    "GLU": lambda: through(nn.GLU(1), after=8),
    "pixel shuffle": lambda: through(nn.PixelShuffle(2), after=4),
    "pixel unshuffle": lambda: through(nn.PixelUnshuffle(2), after=64),
    "depthwise": lambda: through(conv(16, 16, groups=16)),
    "depthwise with a multiplier": lambda: through(conv(16, 48, groups=16), after=48),
    "few groups": lambda: through(conv(16, 24, groups=2), after=24),
    "many groups": lambda: through(conv(16, 32, groups=8), after=32),
    "group norm": lambda: through(nn.GroupNorm(4, 16)),
    "weight norm": lambda: through(parametrizations.weight_norm(conv(16, 16))),
    "transposed": lambda: through(nn.ConvTranspose2d(16, 24, 2, 2), after=24),
    "transposed in groups": lambda: through(nn.ConvTranspose2d(16, 24, 2, 2, groups=2), after=24),
    "transposed depthwise": lambda: through(nn.ConvTranspose2d(16, 32, 2, 2, groups=16), after=32),
}


@pytest.mark.parametrize("name", PASSING)
def test_channels_pass_through(name):
    model = PASSING[name]()
    pruner, small = shrunk(model)
    assert list(pruner.protected) == ["out"]
    assert small.a.out_channels == small.a.weight.shape[0] < 16
    assert macs(small, torch.randn(2, 3, 8, 8)) == pruner.summary()["macs"]["kept"]


def shuffle(net, x):
    return x.view(len(x), 2, x.shape[1] // 2, 8, 8).transpose(1, 2).flatten(1, 2)


PROTECTING = {
    "slice": (lambda: between(lambda net, x: x[:, :8], after=8), "getitem"),
    "split": (lambda: between(lambda net, x: torch.add(*x.split(8, 1)), after=8), "split"),
    "uneven chunk": (lambda: between(lambda net, x: x.chunk(3, 1)[0], after=6), "chunk"),
    "shuffle": (lambda: between(shuffle), "view"),
    "softmax": (lambda: through(nn.Softmax(1)), "softmax in op"),
    "mean": (lambda: between(lambda net, x: x - x.mean(1, keepdim=True)), "mean"),
    "group norm": (lambda: through(nn.GroupNorm(1, 16)), "group_norm in op"),
    "layer norm": (lambda: through(nn.LayerNorm([16, 8, 8])), "layer_norm in op"),
    "unknown op": (lambda: between(lambda net, x: torch.fft.fft(x, dim=1).real), "fft"),
    "assignment": (lambda: between(lambda net, x: (y := torch.zeros(x.shape), y.__setitem__(..., x))[0]), "setitem"),
    "channel padding": (lambda: between(lambda net, x: F.pad(x, (0, 0, 0, 0, 2, 2)), after=20), "pad"),
    "fixed tensor": (lambda: between(lambda net, x: x * torch.ones(16, 1, 1)), "fixed width"),
    "singular at zero": (lambda: between(lambda net, x: x / x.abs().amax((2, 3), keepdim=True)), "finite"),
    "hard-coded width": (lambda: between(lambda net, x: x.view(-1, 16, 8, 8)), "depends on this width"),
    "width as a number": (lambda: between(lambda net, x: x / x.shape[1]), "depends on this width"),
    "parametrization": (lambda: through(parametrizations.orthogonal(conv(16, 16))), "computes its weight"),
    "spectral norm": (lambda: through(nn.utils.spectral_norm(conv(16, 16))), "computes its weight"),
    "earlier mask": (lambda: through(torch_prune.l1_unstructured(conv(16, 16), "weight", 0.3)), "computes its weight"),
}


@pytest.mark.parametrize("name", PROTECTING)
def test_channels_stay_whole_with_a_reason(name):
    build, reason = PROTECTING[name]
    pruner, small = shrunk(build())
    assert reason in pruner.protected["a"]
    assert (small.a.out_channels, small.b.out_channels) == (16, 8)


def test_a_hard_coded_width_is_found_behind_a_branch_that_starts_at_zero():
    def branch(net, x):
        hidden = net.hidden(x)
        return x + 0 * net.back(hidden / hidden.shape[1])

    pruner, small = shrunk(between(branch, hidden=conv(16, 16), back=conv(16, 16)))
    assert "depends on this width" in pruner.protected["hidden"]
    assert small.a.out_channels == 8


def test_residual_and_squeeze_excite_form_one_group():
    def middle(net, x):
        y = net.body(x)
        return x + y * net.excite(net.squeeze(y.mean((2, 3))).relu()).sigmoid().view(len(y), y.shape[1], 1, 1)

    pruner, small = shrunk(between(middle, body=block(16, 16), squeeze=nn.Linear(16, 4), excite=nn.Linear(4, 16)))
    assert pruner.summary()["groups"][0]["layers"] == ["a", "body.0", "excite"]
    assert small.a.out_channels == small.body[1].num_features == small.excite.out_features == 8


def test_every_occurrence_in_a_concat_goes_at_its_offset():
    model = Net(
        lambda net, x: net.out(torch.cat([a := net.a(x), x, net.b(x), a], 1)),
        a=conv(3, 4),
        b=conv(3, 2),
        out=conv(13, 2),
    )
    with torch.no_grad():
        model.a.weight[[1, 3]] *= 0.01
        model.b.weight[0] *= 0.01
    original = model.out.weight.clone()
    _, small = shrunk(model)
    assert torch.equal(small.out.weight, original[:, [0, 2, 4, 5, 6, 8, 9, 11]])


@pytest.mark.parametrize("flatten", [lambda x: x.flatten(1), lambda x: x.permute(0, 2, 3, 1).reshape(len(x), -1)])
def test_flatten_into_linear_drops_whole_blocks(flatten):
    _, small = shrunk(Net(lambda net, x: net.out(flatten(net.a(x))), a=conv(3, 8), out=nn.Linear(8 * 64, 2)))
    assert small.out.in_features == 4 * 64


def test_linear_reshaped_to_a_map_drops_whole_blocks():
    model = Net(lambda net, x: net.out(net.a(x).view(len(x), -1, 2, 2)), a=nn.Linear(5, 32), out=conv(8, 2))
    _, small = shrunk(model, (2, 5))
    assert (small.a.out_features, small.out.in_channels) == (16, 4)


def test_groups_follow_and_one_output_is_not_depthwise():
    _, small = shrunk(
        nn.Sequential(conv(3, 16), conv(16, 32, groups=16), conv(32, 16, groups=2), conv(16, 1), conv(1, 2))
    )
    assert [(layer.in_channels, layer.out_channels, layer.groups) for layer in small] == [
        (3, 8, 1),
        (8, 16, 8),
        (16, 8, 2),
        (8, 1, 1),
        (1, 2, 1),
    ]


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (nn.Conv1d, (2, 3, 9)),
        (nn.Conv3d, (2, 3, 5, 5, 5)),
        (nn.ConvTranspose1d, (2, 3, 4)),
        (nn.ConvTranspose2d, (2, 3, 4, 4)),
        (nn.ConvTranspose3d, (2, 3, 2, 2, 2)),
    ],
)
def test_the_right_axis_is_scored(kind, shape):
    model = nn.Sequential(kind(3, 6, 2), nn.ReLU(), kind(6, 4, 2))
    axis = int(model[0].transposed)
    with torch.no_grad():
        model[0].weight.transpose(0, axis)[[0, 2, 5]] *= 0.01
        model[2].weight.transpose(0, 1 - axis)[[0, 2, 5]] *= 0.01
    original = model[0].weight.clone()
    _, small = shrunk(model, shape)
    assert torch.equal(small[0].weight, original.index_select(axis, torch.tensor([1, 3, 4])))


def test_a_module_called_twice_and_tied_weights():
    model = between(lambda net, x: net.twin(net.shared(net.shared(x))), shared=conv(16, 16), twin=conv(16, 16))
    model.twin.weight = model.shared.weight
    pruner, small = shrunk(model)
    assert small.twin.weight is small.shared.weight
    assert (small.twin.in_channels, small.twin.out_channels, small.twin.bias.shape) == (8, 8, (8,))
    assert pruner.summary()["params"]["kept"] == sum(parameter.numel() for parameter in small.parameters())
    assert pruner.summary()["macs"]["kept"] == macs(small, torch.randn(2, 3, 8, 8))


def test_a_head_that_runs_only_in_training():
    def forward(net, x):
        x = net.a(x)
        return (net.out(x), net.aux(x)) if net.training else net.out(x)

    _, small = shrunk(Net(forward, a=conv(3, 16), out=conv(16, 2), aux=nn.Sequential(block(16, 8), conv(8, 5))))
    assert (small.aux[0][0].in_channels, small.aux[1].out_channels) == (8, 5)


def test_a_training_head_that_cannot_be_traced_keeps_its_input():
    def forward(net, x, target=None):
        y = net.b(x := net.a(x))
        return F.mse_loss(target.float(), net.aux(x)) if net.training else net.out(y)

    model = Net(forward, a=conv(3, 12), b=conv(12, 16), out=conv(16, 2), aux=conv(12, 1))
    small = prune_kit.prune(model, torch.randn(1, 3, 8, 8), sparsity=0.5)
    assert (small.a.out_channels, small.b.out_channels) == (12, 8)
    assert small.train()(torch.randn(1, 3, 8, 8), torch.randn(1, 1, 8, 8)).isfinite()


def test_results_that_leave_by_another_way_keep_their_width():
    sink = []

    def forward(net, x):
        net.features = net.a(x)
        hidden = net.b(net.features)
        sink.append(net.side(hidden))
        return net.out(hidden)

    model = Net(forward, a=conv(3, 16), b=conv(16, 16), side=conv(16, 16), out=conv(16, 2))
    pruner, small = shrunk(model)
    assert (small.a.out_channels, small.b.out_channels, small.side.out_channels) == (16, 8, 16)
    assert "attribute" in pruner.protected["a"]


def test_frozen_parameters_are_pruned_and_stay_frozen():
    model = through(nn.BatchNorm2d(16))
    model.a.requires_grad_(False)
    _, small = shrunk(model)
    assert small.a.out_channels == 8
    assert [name for name, p in small.named_parameters() if not p.requires_grad] == ["a.weight", "a.bias"]


def test_lazy_modules_are_refused():
    with pytest.raises(ValueError, match=r"0\.weight belongs to a lazy module"):
        prune_kit.prune(nn.Sequential(nn.LazyConv2d(8, 3), conv(8, 2)), torch.randn(1, 3, 8, 8), sparsity=0.5)


def test_nested_inputs_and_outputs():
    def forward(net, pair, table, *, gain):
        hidden = net.a(pair[0] + pair[1] + table["x"]) * gain
        return {"main": [net.out(net.b(hidden))], "features": (hidden,)}

    model, x = Net(forward, a=conv(3, 16), b=conv(16, 16), out=conv(16, 2)), torch.randn(1, 3, 8, 8)
    small = prune_kit.prune(model, ([x, x], {"x": x}), example_kwargs={"gain": 2.0}, sparsity=0.5)
    assert (small.a.out_channels, small.b.out_channels, small.out.out_channels) == (16, 8, 2)


def test_a_rule_opens_up_a_custom_op():
    @torch.library.custom_op("prune_kit_tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    model, x = between(lambda net, x: cube(x)), torch.randn(1, 3, 8, 8)
    assert "prune_kit_tests.cube" in prune_kit.Pruner(model, x, sparsity=0.5).protected["a"]
    prune_kit.register_rule(cube)(lambda call: call.emit(call.channels(call.args[0])))
    try:
        assert prune_kit.prune(model, x, sparsity=0.5).a.out_channels == 8
    finally:
        del RULES["prune_kit_tests.cube"]


def test_shrink_raises_when_the_two_differ():
    model = between(lambda net, x: x * (2 if x.shape[1] == 2 else 1))
    pruner = prune_kit.Pruner(model, torch.randn(1, 3, 8, 8), sparsity=0.875, round_to=1)
    pruner.step(1.0)
    with pytest.raises(RuntimeError, match="would not equal the masked one: the result of b"):
        pruner.shrink()


def test_a_shrunk_model_compiles_and_exports():
    _, small = shrunk(through(block(16, 16, groups=16)))
    x = torch.randn(2, 3, 8, 8)
    assert relative_error(torch.compile(small, fullgraph=True, backend="aot_eager")(x), small(x)) < 1e-6
    assert relative_error(torch.export.export(small, (x,)).module()(x), small(x)) < 1e-6
