import copy
import itertools

import pytest
import torch
from torch import nn

from prune_kit import Pruner, prune
from tests.helpers import conv, macs, parameters, same_state, small_cnn

X = torch.randn(1, 3, 8, 8)


def widths(model):
    return [layer.out_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)]


@pytest.mark.parametrize("options", [{}, {"scope": "global"}, {"criterion": "lamp"}], ids=str)
@pytest.mark.parametrize("fraction", [0.9, 0.5, 0.13])
def test_each_budget_is_met_from_below(fraction, options):
    model = small_cnn(64)
    by_macs, by_params = (prune(model, X, **{key: fraction}, **options) for key in ("keep_macs", "keep_params"))
    assert fraction - 0.02 <= macs(by_macs, X) / macs(model, X) <= fraction
    assert fraction - 0.02 <= parameters(by_params) / parameters(model) <= fraction
    assert all(width % 8 == 0 for width in widths(by_macs) + widths(by_params))
    by_count = prune(model, X, sparsity=1 - fraction, round_to=1, **options)
    assert fraction - 0.02 <= sum(widths(by_count)) / sum(widths(model)) <= fraction + 1e-9


@pytest.mark.parametrize("fraction", [0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2])
def test_coarse_widths_come_within_two_points_wherever_some_choice_does(fraction):
    def cost(a, b, c):
        return 64 * 27 * a + 16 * 9 * (a * b + b * c) + 10 * c

    shares = [cost(*choice) / cost(16, 32, 32) for choice in itertools.product([8, 16], *[[8, 16, 24, 32]] * 2)]
    best = max(share for share in shares if share <= fraction)
    achieved = cost(*widths(prune(small_cnn(16), X, keep_macs=fraction))) / cost(16, 32, 32)
    assert min(best, fraction - 0.02) <= achieved <= fraction


def test_limits_hold():
    model = small_cnn(64)
    assert all(width % 32 == 0 for width in widths(prune(model, X, keep_macs=0.4, round_to=32)))
    assert widths(prune(model, X, keep_macs=0.5, ignore=["1.*"]))[1] == 128
    assert widths(prune(model, X, keep_macs=0.3, max_sparsity={"0": 0.125}))[0] == 56
    with torch.no_grad():
        model[1][0].weight[1:] *= 1e-4
        model[2][0].weight[:, 1:] *= 1e-4
    assert widths(prune(model, X, keep_macs=0.15, scope="global", min_channels=20, round_to=1))[1] == 20


def test_default_rounding_gives_way_only_where_the_target_needs_it():
    model = nn.Sequential(conv(3, 8), conv(8, 8), conv(8, 2))
    assert widths(prune(model, X, keep_macs=0.5)) == [4, 4, 2]


def test_an_unreachable_target_names_one_that_works():
    with pytest.raises(ValueError, match=r"out of reach.*keep_macs=0\.\d+.*min_channels=24") as error:
        Pruner(small_cnn(), X, keep_macs=0.01, min_channels=24)
    reachable = float(str(error.value).split("keep_macs=")[2].split(". ")[0])
    assert widths(prune(small_cnn(), X, keep_macs=reachable, min_channels=24)) == [24, 24, 24]


def test_the_ramp_only_adds_to_the_masks():
    model = small_cnn(64)
    pruner, before = Pruner(model, X, keep_macs=0.2), set()
    for progress in (0.25, 0.5, 0.4, 1.0):
        nn.init.normal_(model[1][0].weight)
        pruner.step(progress)
        gone = set((model[1][0].weight.flatten(1) == 0).all(1).nonzero()[:, 0].tolist())
        assert gone >= before and gone
        before, cost = gone, pruner.summary()["macs"]
        assert -0.02 <= cost["kept"] / cost["dense"] - (1 - 0.8 * pruner.progress) <= 0


def test_scores_are_rows_of_producers_plus_columns_of_consumers(device):
    model = nn.Sequential(conv(3, 32), nn.ReLU(), conv(32, 4)).to(device)
    scores = model[0].weight.abs().sum((1, 2, 3)) + model[2].weight.abs().sum((0, 2, 3))
    expected = model[0].weight[scores.topk(16).indices.sort().values]
    assert torch.equal(prune(model, X, sparsity=0.5)[0].weight, expected)


@pytest.mark.parametrize("granularity", ["channel", "kernel", "weight", "2:4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtype_and_layout_are_kept_and_change_no_mask(granularity, dtype, device):
    model = small_cnn(16).to(device, torch.bfloat16 if dtype == torch.float64 else dtype).float()
    other = copy.deepcopy(model).to(dtype=dtype, memory_format=torch.channels_last)
    expected, actual = (prune(each, X, sparsity=0.5, granularity=granularity) for each in (model, other))
    weight = actual[1][0].weight
    assert weight.dtype == dtype and weight.is_contiguous(memory_format=torch.channels_last)
    assert same_state(actual.float(), expected.state_dict())


@pytest.mark.parametrize("granularity", ["channel", "kernel", "weight", "2:4"])
def test_ties_are_broken_the_same_way_under_any_seed(granularity):
    results = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        model = nn.Sequential(conv(4, 16, bias=False), conv(16, 4, bias=False))
        for layer in model:
            nn.init.ones_(layer.weight)
        Pruner(model, torch.randn(1, 4, 4, 4), sparsity=0.5, granularity=granularity).step(1.0)
        results.append(torch.cat([layer.weight.flatten() for layer in model]))
    assert torch.equal(*results)
    assert results[0].mean() == 0.5
