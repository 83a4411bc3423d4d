"""Seeded random networks built from the supported ops."""

import random

import pytest
import torch
from torch import nn

from tests.helpers import Net, block, conv, macs, parameters, shrunk


def random_step(rng, widths):
    """A function of (layer, earlier results), its layer, and the width of its result."""
    first, second = rng.randrange(len(widths)), len(widths) - 1
    width, new = widths[second], rng.choice([4, 8, 12, 16])
    groups = rng.choice([count for count in (1, 2, 4, width) if width % count == 0])
    steps = [
        (lambda layer, xs: layer(xs[second]), block(width, new, rng.choice([1, 3])), new),
        (lambda layer, xs: layer(xs[second]), conv(width, 2 * groups * 2, groups=groups), 4 * groups),
        (lambda layer, xs: layer(xs[second]), nn.ConvTranspose2d(width, new, 3, padding=1), new),
        (
            lambda layer, xs: layer(xs[second]),
            rng.choice([nn.Sigmoid(), nn.PReLU(width), nn.BatchNorm2d(width)]),
            width,
        ),
        (lambda layer, xs: xs[second] + layer(xs[first]), conv(widths[first], width, 1), width),
        (
            lambda layer, xs: xs[second] * layer(xs[first].mean((2, 3)))[..., None, None],
            nn.Linear(widths[first], width),
            width,
        ),
        (lambda layer, xs: torch.cat([xs[first], xs[second]], 1), nn.Identity(), widths[first] + width),
        (lambda layer, xs: layer(xs[second].movedim(1, -1)).permute(0, 3, 1, 2), nn.Linear(width, new), new),
        (
            lambda layer, xs: layer(xs[second]),
            nn.Sequential(nn.PixelUnshuffle(2), nn.Upsample(scale_factor=2.0)),
            4 * width,
        ),
        (lambda layer, xs: xs[second].softmax(1), nn.Identity(), width),
    ]
    if width % 2 == 0:
        steps.append((lambda layer, xs: torch.sub(*xs[second].chunk(2, 1)), nn.Identity(), width // 2))
    if width == widths[first]:
        steps.append((lambda layer, xs: xs[first] + xs[second], nn.Identity(), width))
    return rng.choice([step for step in steps if step[2] <= 64])


def random_network(seed):
    rng = random.Random(seed)
    widths, functions, layers = [16], [], nn.ModuleList()
    for _ in range(rng.randint(4, 12)):
        function, layer, width = random_step(rng, widths)
        functions.append(function)
        layers.append(layer)
        widths.append(width)

    def forward(net, x):
        results = [net.stem(x)]
        for function, layer in zip(functions, net.layers):
            results.append(function(layer, results))
        return net.out(net.last(results[-1]).flatten(1))

    return Net(forward, stem=block(3, 16), layers=layers, last=block(widths[-1], 8), out=nn.Linear(8 * 16, 3))


@pytest.mark.parametrize("seed", range(60))
def test_shrunk_equals_masked(seed):
    criterion = ["l1", "l2", "lamp", "random", "fpgm", "bn_scale"][seed % 6]
    pruner, small = shrunk(
        random_network(seed), (2, 3, 4, 4), criterion=criterion, scope=["layer", "global"][seed // 30]
    )
    summary = pruner.summary()
    # The rehearsal would cover for a wrong rule by protecting its channels.
    assert not [reason for reason in pruner.protected.values() if "depends on this width" in reason]
    assert summary["sparsity"] >= 0.5
    assert summary["macs"]["kept"] == macs(small, torch.randn(2, 3, 4, 4))
    assert summary["params"]["kept"] == parameters(small)
