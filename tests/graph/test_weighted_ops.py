"""Ops with weights besides convs and Linear. Their MACs are worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, rnn

import prune_kit
from prune_kit.graph.tracer import count_macs
from tests.graph.helpers import Dense, calibrated_errors, halved, reloaded
from tests.helpers import Net, conv, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm`")
# Each with whether its weight is [inputs, outputs].
PRODUCTS = {
    "addmm": (lambda x, w, b: torch.addmm(b, x, w), True),
    "operator": (lambda x, w, b: x @ w + b, True),
    "transpose": (lambda x, w, b: x.mm(w.t()) + b, False),
    "from the left": (lambda x, w, b: (w @ x.T).T + b, False),
    "einsum": (lambda x, w, b: torch.einsum("bi,io->bo", x, w) + b, True),
    "implicit einsum": (lambda x, w, b: torch.einsum("...i,oi", [x, w]) + b, False),
    "linear of a cast": (lambda x, w, b: F.linear(x, w.T.to(x.dtype), b), True),
}


def mlp(name):
    function, flipped = PRODUCTS[name]
    first, second = (Dense(function, *(io if flipped else io[::-1]), outputs=io[1]) for io in ((12, 32), (32, 6)))
    return nn.Sequential(first, nn.Sigmoid(), second)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_a_weight_is_a_layer(name):
    pruner, small = halved(mlp(name), 12)
    assert small[0].bias.shape == (16,)
    assert pruner.summary()["macs"] == {"dense": 2 * 32 * 18, "kept": 2 * 16 * 18, "minimum": 2 * 18}


@pytest.mark.parametrize("name", PRODUCTS)
def test_2_4_runs_along_its_inputs(name):
    pruner = prune_kit.Pruner(model := mlp(name), torch.randn(1, 12), granularity="2:4")
    pruner.step(1.0)
    for layer in model[::2]:
        rows = layer.weight.T if PRODUCTS[name][1] else layer.weight
        assert ((rows.reshape(-1, 4) == 0).sum(1) == 2).all()


@pytest.mark.parametrize("granularity", ["channel", "weight"])
@pytest.mark.parametrize("name", ["addmm", "operator"])
def test_it_is_refitted(name, granularity):
    plain, refitted = calibrated_errors(mlp(name), 12, sparsity=0.5, granularity=granularity)
    assert refitted < 0.2 * plain


def test_a_weight_that_runs_both_ways_is_refitted_as_it_is_stored():
    model = Net(lambda net, x: net.code(x).tanh() @ net.code.weight, code=nn.Linear(12, 32))
    assert max(calibrated_errors(model, 12, sparsity=0.25)) < 1


def test_two_activations_lose_the_channels_that_they_are_multiplied_over():
    def forward(net, x):
        q, k, v = (layer(x).flatten(2) for layer in (net.q, net.k, net.v))
        return net.out((v @ (q.mT @ k).softmax(1)).unflatten(2, (4, 4)))

    pruner, small = halved(
        Net(forward, q=conv(3, 8, 1), k=conv(3, 8, 1), v=conv(3, 12, 1), out=conv(12, 3, 1)), 3, 4, 4
    )
    assert (small.q.out_channels, small.k.out_channels, small.v.out_channels) == (4, 4, 6)
    assert pruner.summary()["macs"]["kept"] == 2 * 16 * (3 * (4 + 4 + 6 + 6) + 16 * (4 + 6))


def test_a_fixed_matrix_is_no_weight():
    model = Net(lambda net, x: net.out(x @ net.basis), out=nn.Linear(8, 8))
    model.register_buffer("basis", torch.randn(8, 8))
    prune_kit.Pruner(model, torch.randn(1, 8), granularity="weight", sparsity=0.5).step(1.0)
    assert model.basis.all() and (model.out.weight == 0).sum() == 32


def packed(layer, x):
    sequences = rnn.pack_padded_sequence(x, [5] * len(x), batch_first=True)
    return rnn.pad_packed_sequence(layer(sequences)[0], batch_first=True)[0]


def outputs(layer, x):
    return layer(x)[0]


def last_state(layer, x):
    return layer(x)[1][-1]


def stepwise(cell, x):
    state = None
    for step in x.unbind(1):
        state = cell(step, state)
    return state[0] if isinstance(state, tuple) else state


# The layer, how it is called, its outputs, and its MACs for a step once all widths are halved.
RECURRENT = {
    "LSTM": (lambda: nn.LSTM(12, 16, 2, True, True, bidirectional=True), outputs, 32, 2 * 4 * 8 * (6 + 8 + 16 + 8)),
    "projection": (lambda: nn.LSTM(12, 16, batch_first=True, proj_size=8), outputs, 8, 4 * 8 * (6 + 4) + 8 * 4),
    "packed": (lambda: nn.LSTM(12, 16, bias=False), packed, 16, 4 * 8 * (6 + 8)),
    "GRU": (lambda: nn.GRU(12, 16, 2, batch_first=True), last_state, 16, 3 * 8 * (6 + 8 + 8 + 8)),
    "RNN": (lambda: nn.RNN(12, 16, batch_first=True), outputs, 16, 8 * (6 + 8)),
    "LSTM cell": (lambda: nn.LSTMCell(12, 16), stepwise, 16, 4 * 8 * (6 + 8)),
    "GRU cell": (lambda: nn.GRUCell(12, 16), stepwise, 16, 3 * 8 * (6 + 8)),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_lose_inputs_and_hidden_units(name, tmp_path):
    layer, use, width, each_step = RECURRENT[name]

    def build():
        return Net(
            lambda net, x: net.out(use(net.rnn, net.a(x))), a=nn.Linear(3, 12), rnn=layer(), out=nn.Linear(width, 2)
        )

    pruner, small = halved(build(), 5, 3)
    x = torch.randn(2, 5, 3)
    assert (small.rnn.input_size, small.rnn.hidden_size) == (6, 8)
    assert pruner.summary()["macs"]["kept"] == 2 * 5 * (18 + each_step) + small(x).numel() * width // 2
    assert torch.equal(reloaded(small, build(), tmp_path)(x), small(x))


def test_an_lstm_counts_and_shrinks_the_same_on_every_device(device):
    model = Net(lambda net, x: net.out(net.rnn(x)[0]), rnn=nn.LSTM(3, 16), out=nn.Linear(16, 2)).to(device)
    x = torch.randn(5, 2, 3, device=device)
    pruner = prune_kit.Pruner(model, x, sparsity=0.5)
    pruner.step(1.0)
    small = pruner.shrink()
    assert (count_macs(model, x), count_macs(small, x)) == (10 * (64 * 19 + 32), 10 * (32 * 11 + 16))
    assert relative_error(small(x), model(x)) < 1e-2


def test_a_first_state_follows_if_it_is_built_from_an_attribute_and_pins_if_it_is_an_input():
    def forward(net, x, state=None):
        return net.out(net.rnn(x, x.new_zeros(1, len(x), net.hidden) if state is None else state)[0])

    model = Net(forward, rnn=nn.GRU(3, 16, batch_first=True), out=nn.Linear(16, 2), hidden=16)
    with pytest.raises(ValueError, match="gru in rnn ties them to a tensor of fixed width"):
        prune_kit.Pruner(model, (torch.randn(2, 5, 3), torch.randn(1, 2, 16)), sparsity=0.5)
    assert halved(model, 5, 3)[1].hidden == 8


def deformable(groups=1, offset_groups=1, bias=True):
    bend = torchvision.ops.DeformConv2d(16, 16, 3, padding=1, groups=groups, bias=bias)
    layers = {"a": conv(3, 16, 1), "guide": conv(3, 18 * offset_groups, 1), "out": conv(16, 2, 1)}
    return Net(lambda net, x: net.out(net.bend(net.a(x), net.guide(x))), bend=bend, **layers)


@pytest.mark.parametrize(("groups", "offset_groups", "bias"), [(1, 1, True), (2, 4, False), (16, 1, True)])
def test_deformable_convs(groups, offset_groups, bias):
    pruner, small = halved(deformable(groups, offset_groups, bias), 3, 4, 4)
    assert (small.bend.in_channels, small.bend.out_channels, small.bend.groups) == (8, 8, min(groups, 8))
    assert pruner.summary()["macs"]["kept"] == 32 * (3 * 8 + 54 * offset_groups + 9 * 64 // min(groups, 8) + 16)


def test_channels_pass_through_the_pooling_of_regions():
    def forward(net, x):
        boxes = [torch.tensor([[0.0, 0, 6, 6], [1, 1, 300, 300]])] * len(x)
        levels = {"0": (fine := net.a(x)), "1": F.max_pool2d(fine, 2)}
        return net.out(net.pool(levels, boxes, [(8, 8)] * len(x)).flatten(1))

    pool = torchvision.ops.MultiScaleRoIAlign(["0", "1"], 2, 1, canonical_scale=16, canonical_level=0)
    assert halved(Net(forward, a=conv(3, 16), pool=pool, out=nn.Linear(64, 2)), 3, 8, 8)[1].out.in_features == 32


def normed(wrap, dim=0):
    layers = [nn.Conv1d(3, 16, 3), nn.ConvTranspose1d(16, 16, 2), nn.Conv1d(16, 16, 3, groups=16), nn.Conv1d(16, 2, 1)]
    return nn.Sequential(*(wrap(layer, dim=dim) for layer in layers))


@pytest.mark.parametrize("dim", [0, 1, 2, None])
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, parametrizations.weight_norm], ids=["old", "new"])
def test_weight_norm(wrap, dim, tmp_path):
    pruner, small = halved(normed(wrap, dim), 3, 8)
    assert [group["name"] for group in pruner.summary()["groups"]] == ["0", "1"]
    loaded, x = reloaded(small, normed(wrap, dim), tmp_path), torch.randn(2, 3, 8)
    assert [(layer.in_channels, len(layer.weight), layer.groups) for layer in loaded[1:3]] == [(8, 8, 1), (8, 8, 8)]
    assert torch.equal(loaded(x), small(x))


def test_weight_norm_is_scored_by_the_weight_that_it_computes():
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 2))
    model[0].parametrizations.weight.original0.data = torch.tensor([[50.0], [0.1], [0.2], [60]])
    model[0].parametrizations.weight.original1.data[1:3] *= 1000
    assert halved(model, 4)[1][0].parametrizations.weight.original0.tolist() == [[50], [60]]


@pytest.mark.parametrize("granularity", ["channel", "weight"])
def test_masks_leave_the_other_weights_of_weight_norm_as_they_were(granularity):
    model = normed(parametrizations.weight_norm)
    before = [layer.weight.clone() for layer in model]
    pruner = prune_kit.Pruner(model, torch.randn(1, 3, 8), sparsity=0.5, granularity=granularity)
    for progress in (0.5, 1.0):
        pruner.step(progress)
    for layer, dense in zip(model, before):
        torch.testing.assert_close(layer.weight, dense * (layer.weight != 0))
    assert not model[1].weight.all()


@pytest.mark.parametrize("granularity", ["kernel", "weight"])
def test_zeros_leave_weight_norm_something_to_divide_by(granularity):
    layer = parametrizations.weight_norm(conv(8, 8))
    layer.parametrizations.weight.original0.data[:4] *= 1e-3
    prune_kit.Pruner(layer, granularity=granularity, sparsity=0.75).step(1.0)
    assert layer.weight.isfinite().all() and (layer.weight == 0).float().mean() == 0.75


@pytest.mark.parametrize("granularity", ["weight", "2:4"])
@pytest.mark.parametrize("example", [None, torch.randn(5, 2, 16)])
@pytest.mark.parametrize("build", [lambda: nn.TransformerEncoderLayer(16, 2, 32), lambda: nn.GRU(16, 8, 2)])
def test_zeros_reach_the_matrices_of_attention_and_rnns(build, example, granularity):
    prune_kit.Pruner(model := build(), example, granularity=granularity, sparsity=0.5, scope="layer").step(1.0)
    assert [float((weight == 0).float().mean()) for weight in model.parameters() if weight.ndim == 2] == [0.5] * 4


def test_kernels_of_a_deformable_conv_go():
    prune_kit.Pruner(model := deformable(), torch.randn(1, 3, 4, 4), granularity="kernel", sparsity=0.5).step(1.0)
    assert (model.bend.weight == 0).flatten(2).all(2).sum() == 128


def test_the_summary_lists_the_matrices_that_torch_sparse_wont_convert():
    model = nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 24), nn.Linear(24, 16))
    listed = prune_kit.Pruner(model, granularity="2:4").summary()["unconvertible"]
    assert [(entry["name"], entry["shape"]) for entry in listed] == [("1", [24, 16]), ("2", [16, 24])]


def test_layers_that_calibration_cannot_see_go_by_their_weights():
    model = Net(
        lambda net, x: net.out(net.rnn(net.a(x))[0]), rnn=nn.GRU(16, 16, batch_first=True), out=nn.Linear(16, 4)
    )
    model.a = parametrizations.weight_norm(nn.Linear(8, 16))
    plain, refitted = calibrated_errors(model, 5, 8, sparsity=0.5)
    assert refitted < plain


def test_an_op_with_a_weight_that_cannot_be_counted_gets_a_warning():
    model = Net(lambda net, x: net.pair(x, x), pair=nn.Bilinear(4, 4, 4))
    with pytest.warns(UserWarning, match="MACs leave out bilinear in pair"):
        count_macs(model, torch.randn(1, 4))


@pytest.mark.parametrize("granularity", ["channel", "weight"])
def test_weight_norm_is_refitted(granularity):
    first, second = (parametrizations.weight_norm(nn.Linear(*sizes)) for sizes in ((12, 32), (32, 6)))
    plain, refitted = calibrated_errors(
        nn.Sequential(first, nn.Tanh(), second), 12, sparsity=0.5, granularity=granularity
    )
    assert refitted < 0.3 * plain
