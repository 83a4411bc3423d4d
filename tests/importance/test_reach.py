"""How much of a layer's error reaches the output."""

import pytest
import torch
from torch import nn

from prune_kit.calibration.batches import Batches
from prune_kit.importance.reach import output_sensitivities
from prune_kit.model.example import Example
from prune_kit.model.layers import find_layers


@pytest.mark.parametrize("inplace", [False, True])
def test_a_channels_sensitivity_is_the_square_of_its_slope(device, inplace):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace), nn.Linear(4, 1)).requires_grad_(False)
    model[0].bias.copy_(torch.tensor([9.0, 9, 9, -9]))  # three channels always pass the ReLU, and the last never does
    model[2].weight.copy_(torch.tensor([[1.0, -2, 3, 4]]))
    data = torch.randn(64, 4, device=device)
    batches = Batches(data, Example((data[:1],)), model.to(device), "regression")
    found = output_sensitivities(batches, find_layers(model, ())[0])
    assert (found["0.weight"] / found["2.weight"]).flatten().tolist() == pytest.approx([1, 4, 9, 0], rel=1e-4)
