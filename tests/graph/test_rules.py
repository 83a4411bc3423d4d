import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prune_kit
from tests.graph.helpers import reloaded
from tests.helpers import Net, conv, shrunk


@torch.library.custom_op("graph_tests::project", mutates_args=())
def project(values: torch.Tensor, table: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    return values @ table + shift


@prune_kit.register_rule(project)
def project_rule(call):
    values, table, shift = call.inputs
    if call.declare_weight(table, transposed=True):
        own = call.channels(table)
        call.couple(call.channels(values).get(1), own[0])
        call.declare_bias(shift, own[1])
        call.declare_macs(len(values) * table.numel())
        call.emit({1: own[1]})


class Projection(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.table, self.shift = nn.Parameter(torch.randn(inputs, outputs)), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return project(x, self.table, self.shift)


def test_a_users_rule_makes_a_custom_op_with_weights_a_layer():
    model, x = nn.Sequential(Projection(6, 32), nn.Sigmoid(), Projection(32, 5)), torch.randn(3, 6)
    pruner = prune_kit.Pruner(model, x, keep_macs=0.5)
    assert pruner.summary()["macs"]["dense"] == 3 * (6 * 32 + 32 * 5)
    pruner.step(1.0)
    small = pruner.shrink()
    assert [tuple(tensor.shape) for tensor in small.parameters()] == [(6, 16), (16,), (16, 5), (5,)]
    assert (model[0].shift == 0).sum() == 16
    torch.testing.assert_close(small(x), model(x))


def around(function):
    return Net(lambda net, x: net.out(function(net.b(net.a(x)))), a=conv(3, 8), b=conv(8, 8), out=conv(8, 2))


def test_a_call_that_its_rule_fails_on_keeps_only_its_own_channels():
    pruner, small = shrunk(around(lambda x: x - x.mean(np.int64(2), keepdim=True)))
    assert (small.a.out_channels, small.b.out_channels) == (4, 8)
    assert "mean in the top-level forward is called in a way that its rule fails on" in pruner.protected["b"]


def test_an_op_on_plain_numbers_protects_nothing():
    _, small = shrunk(around(lambda x: x[:, :, : torch.div(x.shape[2], 2, rounding_mode="floor")]))
    assert small.b.out_channels == 4


@pytest.mark.filterwarnings("error:input's size")
def test_a_norm_with_no_tensors_follows_its_width(tmp_path):
    def build():
        norms = nn.InstanceNorm2d(8), nn.GroupNorm(4, 8, affine=False)
        return nn.Sequential(conv(3, 8), norms[0], conv(8, 8), norms[1], conv(8, 2))

    with warnings.catch_warnings(action="ignore"):
        small = prune_kit.prune(build(), x := torch.randn(1, 3, 8, 8), sparsity=0.5, round_to=1)
    assert (small[1].num_features, small[3].num_groups, small[3].num_channels) == (4, 2, 4)
    assert torch.equal(reloaded(small, build(), tmp_path)(x), small(x))


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(
    ("encoder", "decode"),
    [(lambda: conv(3, 8), F.conv_transpose2d), (lambda: nn.Linear(6, 8), lambda x, weight: F.linear(x, weight.t()))],
)
def test_a_decoder_that_is_tied_to_its_encoder_reads_its_channels(encoder, decode, calibrated):
    model, x = Net(lambda net, x: decode(net.a(x).sigmoid(), net.a.weight), a=encoder()), torch.randn(8, 3, 6, 6)
    pruner = prune_kit.Pruner(model, x, sparsity=0.5, round_to=1, recover=0)
    pruner.step(1.0, calibration=[x] if calibrated else None)
    small = pruner.shrink()
    assert len(small.a.weight) == 4
    torch.testing.assert_close(small(x), model(x))
