"""The trial shrink, even cuts, and what a refusal says."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import prune_kit
from tests.graph.helpers import halved
from tests.helpers import Net, block, conv, macs

X = torch.randn(1, 3, 4, 4)


class ConvCounter(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += func is torch.conv2d
        return func(*args, **(kwargs or {}))


def asserting(x):
    assert x.shape[1] == 8
    return x


PINS = {"size": lambda x: x.view(-1, 8, 4, 4), "factor": lambda x: x * (8 / x.shape[1]), "assert": asserting}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("pin", PINS)
def test_ten_times_as_many_hard_coded_widths_take_about_ten_times_the_work(pin, nested):
    def flat(net, x):
        for pinned, free in net.pairs:
            x = free(PINS[pin](pinned(x)))
        return x

    def calls(depth):
        pairs = nn.ModuleList(nn.Sequential(conv(8, 8, 1), conv(8, 8, 1)) for _ in range(depth))
        blocks = (
            [Net(flat, pairs=pairs[index : index + 1]) for index in range(depth)]
            if nested
            else [Net(flat, pairs=pairs)]
        )
        with ConvCounter() as counter:
            pruner = prune_kit.Pruner(nn.Sequential(conv(3, 8), *blocks, conv(8, 2)), X, sparsity=0.5)
        assert (len(pruner.protected), len(pruner.summary()["groups"])) == (depth + 1, depth + 1)
        return counter.calls

    assert calls(20) < 12 * calls(2)


def test_a_size_from_another_tensor_pins_both():
    def forward(net, x):
        x = net.a(x)
        return net.out(net.c(net.b(x).view(x.shape)))

    model = Net(forward, a=conv(3, 16), b=conv(16, 16), c=conv(16, 16), out=conv(16, 2))
    pruner, _ = halved(model, 3, 4, 4, pinned=True)
    assert all("view in the top-level forward" in pruner.protected[name] for name in "ab")


@pytest.mark.parametrize("example", [torch.zeros(1, 3, 4, 4), torch.full((1, 3, 4, 4), torch.nan)], ids=["0", "NaN"])
def test_a_blank_example_hides_nothing(example):
    scaled = Net(lambda net, x: x * x.shape[1] ** -0.5)
    model = nn.Sequential(conv(3, 16, bias=False), scaled, conv(16, 16, bias=False), conv(16, 2, bias=False))
    assert "depends on this width" in prune_kit.Pruner(model, example, sparsity=0.5).protected["0"]


def test_a_scale_that_starts_at_zero_hides_nothing():
    def forward(net, x):
        hidden = net.a(x) * net.gain
        return net.out(net.b(hidden / hidden.shape[1]))

    model = Net(forward, a=conv(3, 16), b=conv(16, 16), out=conv(16, 2), gain=nn.Parameter(torch.zeros(16, 1, 1)))
    assert "depends on this width" in prune_kit.Pruner(model, X, sparsity=0.5).protected["a"]
    assert not model.gain.any()


def test_autocast_changes_no_verdict(device):
    model = nn.Sequential(conv(3, 64), conv(64, 64), conv(64, 64), conv(64, 2)).to(device)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        pruner = prune_kit.Pruner(model, X, sparsity=0.5)
        pruner.step(1.0)
        assert [layer.out_channels for layer in pruner.shrink()] == [32, 32, 32, 2]


@pytest.mark.parametrize("late", [conv(12, 2), nn.GRU(12, 2)], ids=["conv", "GRU"])
def test_a_layer_that_never_ran_keeps_its_inputs(late):
    model = Net(lambda net, x: net.out(net.b(net.a(x))), a=conv(3, 12), b=conv(12, 16), out=conv(16, 2), late=late)
    pruner, small = halved(model, 3, 4, 4)
    assert "late never ran" in pruner.protected["a"]
    assert (small.a.out_channels, small.b.out_channels) == (12, 8)


@pytest.mark.parametrize("budget", [0.6, 0.45, 0.3, 0.2])
def test_an_even_cut_is_even_and_lands(budget):
    widths = [3, 24, 48, 40, 128]
    model = nn.Sequential(*map(block, widths[:-2], widths[1:]), block(40, 128, 1, stride=4), conv(128, 2, 1)).eval()
    pruner = prune_kit.Pruner(model, X, keep_macs=budget)
    pruner.step(1.0)
    shares = [group["kept"] / group["width"] for group in pruner.summary()["groups"]]
    assert max(shares) / min(shares) < 1.45
    assert budget - 0.02 <= macs(pruner.shrink(), X) / macs(model, X) <= budget


def test_a_refusal_starts_with_the_costliest_width_its_op_and_a_remedy():
    cheap = [layer for _ in range(8) for layer in (conv(3, 3, 1), nn.Softmax(1))]
    spectrum = Net(lambda net, x: torch.fft.fft(x, dim=1).real)
    model = nn.Sequential(*cheap, conv(3, 64), spectrum, conv(64, 3, 1), nn.Softmax(1), conv(3, 4, 1), conv(4, 2, 1))
    with pytest.raises(ValueError, match="out of reach") as error:
        prune_kit.Pruner(model, X, keep_macs=0.5)
    first, second = str(error.value).splitlines()[1:3]
    assert first.startswith("  16 (in layers with 86% of the MACs): fft_fft in 17") and "register_rule" in first
    assert "and 8 more" in second and "softmax" in second


def test_what_is_added_to_a_norms_result_stays_for_the_norms_sake():
    model = Net(lambda net, x: net.out((x := net.norm(net.a(x))) + net.b(x)), norm=nn.LayerNorm(8))
    model.a, model.b, model.out = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)
    with pytest.raises(ValueError, match="layer_norm in norm") as error:
        prune_kit.Pruner(model, X, keep_macs=0.5)
    assert "fixed width" not in str(error.value)


def test_a_standardised_weight_is_called_computed():
    def forward(net, x):
        weight = nn.functional.batch_norm(net.a.weight.view(1, 8, -1), None, None, training=True)
        return net.out(torch.conv2d(x, weight.view_as(net.a.weight)))

    with pytest.raises(ValueError, match=r"a.*: its weight is computed"):
        prune_kit.Pruner(Net(forward, a=conv(3, 8), out=conv(8, 2)), X, sparsity=0.5)


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_is_prepared_for_quantisation_is_told_to_prune_first():
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(conv(3, 16), nn.ReLU(), conv(16, 2))
    model.qconfig = quantization.get_default_qat_qconfig()
    with pytest.raises(ValueError, match="prune first, then prepare"):
        prune_kit.Pruner(quantization.prepare_qat(model), X, keep_macs=0.5)


def test_draws_from_python_and_numpy_pin_nothing_and_are_given_back():
    def forward(net, x):
        size = (random.randint(4, 40), np.random.randint(4, 40)) if net.training else 4
        return net.out(nn.functional.interpolate(net.a(x), size))

    def draws():
        return random.random(), np.random.rand()

    model, drawn = Net(forward, a=nn.Conv2d(3, 8, 1), out=nn.Conv2d(8, 2, 1)), []
    for prunes in (False, True):
        random.seed(1)
        np.random.seed(1)
        if prunes:
            pruner = prune_kit.Pruner(model, torch.randn(1, 3, 4, 4), sparsity=0.5, round_to=1)
            pruner.step(1.0)
            assert pruner.shrink().a.out_channels == 4
        drawn.append(draws())
    assert drawn[0] == drawn[1]


def test_a_sparse_matrix_may_be_an_input_and_an_output():
    def forward(net, x, edges):
        return net.out(torch.sparse.mm(edges, net.b(net.a(x).relu()))), edges

    model = Net(forward, a=nn.Linear(4, 8), b=nn.Linear(8, 8), out=nn.Linear(8, 2))
    inputs = torch.randn(5, 4), torch.eye(5).to_sparse()
    pruner = prune_kit.Pruner(model, inputs, sparsity=0.25, round_to=1)
    pruner.step(1.0)
    small = pruner.shrink()
    assert small.a.out_features < 8
    torch.testing.assert_close(small(*inputs), model(*inputs))


@pytest.mark.filterwarnings("error:Casting complex")
def test_complex_weights_stay_complex_in_the_check():
    seen = set()

    def forward(net, x):
        seen.add(net.filter.is_complex())
        return net.out(net.mix(torch.fft.fft(net.b(net.a(x).relu())) * net.filter).real)

    spectral = {"filter": nn.Parameter(torch.randn(8, dtype=torch.cfloat)), "mix": nn.Linear(8, 8, dtype=torch.cfloat)}
    model = Net(forward, a=nn.Linear(4, 8), b=nn.Linear(8, 8), out=nn.Linear(8, 2), **spectral)
    pruner = prune_kit.Pruner(model, x := torch.randn(5, 4), sparsity=0.15, round_to=1)
    pruner.step(1.0)
    small = pruner.shrink()
    assert small.a.out_features < 8 and seen == {True}
    torch.testing.assert_close(small(x), model(x))
