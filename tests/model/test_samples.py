"""Taking samples from calls."""

import pytest
import torch
from torch import nn

from prune_kit import prune
from prune_kit.model.example import Example
from prune_kit.model.samples import picked
from tests.helpers import macs


def test_picked_rows_come_from_all_calls_and_keep_their_layout():
    images, scale = torch.randn(7, 3, 5, 5).to(memory_format=torch.channels_last), torch.ones(1)
    calls = [Example((part,), {"list": list(part), "more": {"scale": scale}}) for part in images.split(4)]
    batches = [torch.tensor([6, 0, 4]), torch.tensor([3])]
    for call, rows in zip(picked(calls, batches), batches, strict=True):
        assert torch.equal(call.args[0], images[rows]) and torch.equal(torch.stack(call.kwargs["list"]), images[rows])
        assert call.args[0].is_contiguous(memory_format=torch.channels_last) and call.kwargs["more"]["scale"] is scale


@pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")
def test_small_batches_of_sequences_are_not_taken_for_a_list_of_images():
    model, data = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3)), torch.randn(24, 10, 8)
    ours, wanted = (prune(model, data[:4], data.split(size), keep_macs=0.5, recover=0) for size in (4, 8))
    assert macs(ours, data) <= 0.5 * macs(model, data)
    torch.testing.assert_close(ours(data), wanted(data), rtol=0, atol=0.1)
