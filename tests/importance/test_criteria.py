import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from prune_kit import Pruner, prune
from prune_kit.planning.ranking import Ranking
from prune_kit.reporting.sensitivity import MaskedGroups
from tests.helpers import conv, small_cnn

X = torch.randn(4, 3, 8, 8)


def pair():
    return nn.Sequential(conv(3, 32, bias=False), nn.BatchNorm2d(32), nn.ReLU(), conv(32, 4))


def survivors(model):
    return model[0].weight.flatten(1).any(1).nonzero()[:, 0].tolist()


def top(scores, count=16):
    return sorted(scores.topk(count).indices.tolist())


@pytest.mark.parametrize(
    ("criterion", "reference"),
    [
        ("l2", lambda a, norm, b: a.flatten(1).norm(dim=1) + b.transpose(0, 1).flatten(1).norm(dim=1)),
        ("lamp", lambda a, norm, b: a.square().sum((1, 2, 3)) + b.square().sum((0, 2, 3))),
        ("bn_scale", lambda a, norm, b: norm.abs()),
        ("fpgm", lambda a, norm, b: (a[:, None] - a[None]).flatten(2).norm(dim=2).sum(1)),
        (torch.Tensor.neg_, lambda a, norm, b: -a.sum((1, 2, 3)) - b.sum((0, 2, 3))),
    ],
)
def test_channel_criteria(criterion, reference, device):
    model = pair().to(device)
    nn.init.normal_(model[1].weight)
    expected = top(reference(model[0].weight, model[1].weight, model[3].weight))
    Pruner(model, X, sparsity=0.5, criterion=criterion).step(1.0)
    assert survivors(model) == expected


def test_lamp_on_weights_follows_its_definition():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 20))
    with torch.no_grad():
        model[0].weight *= 1e-3
    squares = [layer.weight.detach().flatten().square() for layer in model]
    scores = torch.stack([value / own[own >= value].sum() for own in squares for value in own])
    Pruner(model, granularity="weight", sparsity=0.5, criterion="lamp").step(1.0)
    assert torch.cat([layer.weight.flatten() for layer in model]).nonzero()[:, 0].tolist() == top(scores, 78)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("loss_scale", [1.0, 65536.0])
def test_taylor_is_the_gradient_of_a_gate_on_each_channel(loss_scale, closure, device):
    model = nn.Sequential(conv(3, 32, bias=False), nn.ReLU(), conv(32, 4)).to(device)
    pruner = Pruner(model, X, sparsity=0.5, criterion="taylor")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9, nesterov=True, foreach=True)
    pruner.attach(optimizer)
    expected = 0
    for step in range(3):
        x, gate = torch.randn_like(X, device=device), torch.ones(32, 1, 1, device=device, requires_grad=True)
        (slope,) = torch.autograd.grad(model[2](model[:2](x) * gate).square().mean(), gate)
        expected += slope.flatten().square() / slope.square().sum()

        def backward(x=x, scale=loss_scale / 2**step):
            optimizer.zero_grad()
            (model(x).square().mean() * scale).backward()

        optimizer.step(backward) if closure else (backward(), optimizer.step())
    pruner.step(1.0)
    assert survivors(model) == top(expected)


@pytest.mark.parametrize("granularity", ["channel", "kernel", "weight"])
def test_taylor_needs_gradients_and_spares_frozen_layers(granularity):
    model = small_cnn()
    model[:2].requires_grad_(False)
    options = {"sparsity": 0.4, "criterion": "taylor", "granularity": granularity, "scope": "global"}
    with pytest.raises(ValueError, match="needs gradients"):
        prune(model, X, **options)
    model(X).square().sum().backward()
    assert prune(model, X, **options)[0][0].weight.count_nonzero() > model[0][0].weight.numel() / 4


@pytest.mark.parametrize("granularity", ["channel", "weight"])
def test_random_follows_the_seed_and_draws_nothing_from_it(granularity):
    original, results = pair(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        model, state = copy.deepcopy(original), torch.get_rng_state()
        Pruner(model, X, sparsity=0.5, criterion="random", granularity=granularity).step(1.0)
        assert torch.equal(torch.get_rng_state(), state)
        results.append(model[0].weight)
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


@pytest.mark.parametrize(
    ("granularity", "reference"),
    [
        ("kernel", lambda w: w.norm(dim=(2, 3)).sum()),
        ("weight", lambda w: w.abs().sum()),
        ("channel", lambda w: w.flatten(1).norm(dim=1).sum() + w.transpose(0, 1).flatten(1).norm(dim=1).sum()),
    ],
)
def test_the_penalty_is_a_group_lasso_that_compiles(granularity, reference, device):
    model = pair().to(device)
    pruner = Pruner(model, X, sparsity=0.5, granularity=granularity)
    pruner.step(1.0)
    weights = [model[0].weight, model[3].weight]
    actual = torch.compile(lambda: pruner.penalty(), fullgraph=True, backend="aot_eager")()
    expected = sum(map(reference, weights))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(torch.autograd.grad(actual, weights), torch.autograd.grad(expected, weights))


def test_sensitivity_masks_one_group_at_a_time():
    model = small_cnn(16)
    trials = MaskedGroups(model, X, [0.25, 0.5])
    alive = [
        (name, fraction, [int(masked[i][0].weight.flatten(1).any(1).sum()) for i in range(3)])
        for name, fraction, masked in trials
    ]
    assert len(trials) == len(alive) == 6
    assert alive[1:3] == [("0.0", 0.5, [8, 32, 32]), ("1.0", 0.25, [16, 24, 32])]


@pytest.mark.parametrize("groups", [1, 2, 63, 64, 1000])
def test_units_are_ranked_as_a_stable_sort_ranks_them(groups):
    random = np.random.default_rng(groups)
    sizes = random.integers(2, 130, groups)
    group = np.repeat(np.arange(groups), sizes)
    scores = random.integers(-20, 20, len(group)) * 10.0 ** random.integers(-300, 300, groups)[group]
    keep = random.random(len(group)) < 0.8
    starts = np.searchsorted(group, np.arange(groups))
    ranking = Ranking(SimpleNamespace(sizes=sizes, starts=starts, groups=sizes, group_of_unit=group))
    np.testing.assert_array_equal(ranking.order(scores, keep), np.lexsort((np.where(keep, scores, -np.inf), group)))
