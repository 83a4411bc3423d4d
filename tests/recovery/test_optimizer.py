import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from prune_kit.recovery.optimizer import UPDATE_RMS, Optimizer, muon_macs
from tests.helpers import relative_error


def test_each_matrix_moves_as_under_pytorchs_muon_whatever_shares_its_batch(device):
    shapes = [(24, 40), (50, 20), (30, 7, 3, 3), (17, 33), (64, 64)]
    weights = [torch.randn(shape, device=device) * (place + 1) for place, shape in enumerate(shapes)]
    weights[2] = weights[2].to(memory_format=torch.channels_last)
    theirs, before = [weight.flatten(1).clone() for weight in weights], copy.deepcopy(weights)
    groups = [{"params": [one], "lr": 0.01 * float(one.square().mean().sqrt()) * UPDATE_RMS / 0.2} for one in theirs]
    reference = torch.optim.Muon(groups, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    optimizer = Optimizer(weights, [1.0] * len(weights), torch.float32)
    optimizer.set_rate(0.01)
    for _ in range(3):
        for weight, other in zip(weights, theirs):
            weight.grad = torch.randn_like(weight) / 1000  # too small to be clipped
            other.grad = weight.grad.flatten(1).clone()
        optimizer.step()
        reference.step()
    for start, weight, other in zip(before, weights, theirs):
        assert relative_error(weight - start, other.view(weight.shape) - start) < 0.05  # PyTorch's works in bfloat16


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_an_overflow_and_a_weight_with_no_gradient_move_nothing(dtype, device):
    layers = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).to(device)
    before = copy.deepcopy(layers.state_dict())
    optimizer = Optimizer([*layers.parameters(), torch.empty(0, 16, device=device)], [1.0] * 5, dtype)
    optimizer.set_rate(0.01)
    for scale, moved in ((torch.inf, set()), (1.0, {"0.weight", "0.bias"})):
        (scale * layers[0](torch.randn(4, 16, device=device))).sum().backward()
        optimizer.step()
        assert {name for name, values in layers.state_dict().items() if not torch.equal(values, before[name])} == moved


def test_after_a_reset_the_same_gradients_give_the_same_step():
    layer, x, steps = nn.Linear(16, 16), torch.randn(2, 4, 16), []
    optimizer = Optimizer(list(layer.parameters()), [1.0, 1.0], torch.float32)
    optimizer.set_rate(0.01)
    for batch in (x[0], x[1], x[0]):
        optimizer.reset()
        before = nn.utils.parameters_to_vector(layer.parameters())
        (batch * layer(batch)).sum().backward()
        optimizer.step()
        steps.append(nn.utils.parameters_to_vector(layer.parameters()) - before)
    torch.testing.assert_close(steps[2], steps[0])


def test_the_counted_macs_are_those_that_a_step_takes():
    weights = [torch.randn(shape) for shape in [(64, 16), (32, 8, 3, 3), (8, 64), (40,)]]
    optimizer = Optimizer(weights, [1.0] * 4, torch.float32)
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    assert counter.get_total_flops() == 2 * muon_macs(weights)
