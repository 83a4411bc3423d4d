"""Kernel, weight and 2:4 granularity."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

from prune_kit import Pruner, prune
from prune_kit.planning.thresholds import lowest
from tests.helpers import conv, small_cnn

X = torch.randn(1, 3, 8, 8)


def layers(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def zeros(model):
    return [layer.weight == 0 for layer in layers(model)]


@pytest.mark.parametrize("sparsity", [0.1, 0.5, 0.937])
@pytest.mark.parametrize("scope", ["layer", "global"])
@pytest.mark.parametrize("criterion", ["l1", "l2"])
def test_weight_masks_match_pytorchs(criterion, scope, sparsity, device):
    model = small_cnn(16).to(device)
    for layer in layers(model):
        nn.init.normal_(layer.weight)
    reference = copy.deepcopy(model)
    if scope == "global":
        targets = [(layer, "weight") for layer in layers(reference)]
        torch_prune.global_unstructured(targets, torch_prune.L1Unstructured, amount=sparsity)
    else:
        for layer in layers(reference):
            torch_prune.l1_unstructured(layer, "weight", sparsity)
    Pruner(model, granularity="weight", sparsity=sparsity, scope=scope, criterion=criterion).step(1.0)
    assert all(map(torch.equal, zeros(model), zeros(reference)))


def test_more_weights_than_float32_can_count(device):
    layer = nn.Linear(4100, 4100, bias=False, device=device)
    magnitudes = layer.weight.detach().abs()
    Pruner(layer, granularity="weight", sparsity=0.999).step(1.0)
    gone = layer.weight == 0
    assert int(gone.sum()) == round(0.999 * 4100**2) > 2**24
    assert magnitudes[gone].max() <= magnitudes[~gone].min()


@pytest.mark.parametrize("seed", range(20))
def test_lowest_agrees_with_a_sort(seed, device):
    torch.manual_seed(seed)
    scores = (torch.rand(300) * 20).round(decimals=seed % 3).to(device)
    lengths, costs, amount = [100, 50, 150], [1, 9, 2.5] if seed % 2 else [1, 1, 1], 1 + 14 * seed
    order = scores.argsort(stable=True).cpu()
    spent = torch.tensor(costs).repeat_interleave(torch.tensor(lengths))[order].cumsum(0)
    expected = order[: int((spent < amount).sum()) + 1]
    assert lowest(scores, amount, lengths, costs).nonzero()[:, 0].tolist() == sorted(expected.tolist())


def test_kernels_go_by_their_l1_sums(device):
    model = small_cnn(16).to(device)
    sums = {name: layer.weight.detach().abs().sum((2, 3)) for name, layer in model.named_modules() if name[1:] == ".0"}
    pruner = Pruner(model, granularity="kernel", sparsity=0.25)
    pruner.step(1.0)
    torch.testing.assert_close(dict(pruner.filter_sums), sums)
    for name, expected in sums.items():
        gone = expected <= expected.flatten().kthvalue(expected.numel() // 4).values
        assert torch.equal(model.get_submodule(name).weight == 0, gone[:, :, None, None].expand(-1, -1, 3, 3))
    assert model[-1].weight.all()


def test_global_kernel_pruning_is_fair_to_1x1_layers():
    model = nn.Sequential(conv(8, 8, 1), conv(8, 8, 3))
    nn.init.constant_(model[0].weight, 2)
    nn.init.constant_(model[1].weight, 1)
    Pruner(model, granularity="kernel", sparsity=0.45, scope="global").step(1.0)
    assert [int(gone.sum()) for gone in zeros(model)] == [0, 288]


@pytest.mark.parametrize("granularity", ["kernel", "weight"])
@pytest.mark.parametrize("scope", ["layer", "global"])
def test_budgets_count_the_weights_that_are_left(granularity, scope):
    model = small_cnn(16)
    positions = [64, 16, 16, 1]
    small = prune(model, X, granularity=granularity, scope=scope, keep_macs=0.4)
    left = sum(count * int((~gone).sum()) for count, gone in zip(positions, zeros(small)))
    assert 0.39 <= left / sum(count * layer.weight.numel() for count, layer in zip(positions, layers(model))) <= 0.4


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_no_layer_is_emptied_or_passes_its_limit(scope):
    model = nn.Sequential(conv(4, 4), conv(4, 4), conv(4, 40))
    with torch.no_grad():
        model[0].weight *= 1e-6
        model[1].weight *= 1e-6
    Pruner(model, granularity="weight", sparsity=0.5, scope=scope, max_sparsity={"1": 0.25}).step(1.0)
    gone = [int(each.sum()) for each in zeros(model)]
    assert gone[0] < 144 and gone[1] == 36
    assert sum(gone) == pytest.approx(864, abs=1)


def test_two_of_every_four_input_channels_go(device):
    model = small_cnn(16).to(device)
    original = copy.deepcopy(model)
    pruner = Pruner(model, granularity=124)  # what YAML 1.1 makes of 2:4
    pruner.step(0.5)
    assert pruner.summary()["sparsity"] == 0.25
    pruner.step(1.0)
    for layer, dense in zip(layers(model)[1:], layers(original)[1:]):
        fours, before = (each.weight.movedim(1, -1).reshape(-1, 4).abs() for each in (layer, dense))
        assert torch.equal(fours.sort().values, before.sort().values * torch.tensor([0, 0, 1, 1], device=device))
    assert pruner.protected == {"0.0": "its input channels per group (3) are no multiple of 4"}
    assert model[0][0].weight.all()


def test_masks_take_a_byte_a_weight_and_a_bit_when_saved():
    model = small_cnn(16)
    pruner = Pruner(model, granularity="weight", sparsity=0.5)
    pruner.step(1.0)
    weights = sum(layer.weight.numel() for layer in layers(model))
    assert pruner._engine.strategy.masks(torch.device("cpu"))[0].untyped_storage().nbytes() == weights
    assert sum(packed.nbytes for packed in pruner.state_dict()["masks"]["keep"].values()) == weights / 8
