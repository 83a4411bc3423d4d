"""Taking samples from calls."""

import torch

from prune_kit.model.example import Example
from prune_kit.model.samples import picked


def test_picked_rows_come_from_all_calls_and_keep_their_layout():
    images, scale = torch.randn(7, 3, 5, 5).to(memory_format=torch.channels_last), torch.ones(1)
    calls = [Example((part,), {"list": list(part), "more": {"scale": scale}}) for part in images.split(4)]
    batches = [torch.tensor([6, 0, 4]), torch.tensor([3])]
    for call, rows in zip(picked(calls, batches), batches, strict=True):
        assert torch.equal(call.args[0], images[rows]) and torch.equal(torch.stack(call.kwargs["list"]), images[rows])
        assert call.args[0].is_contiguous(memory_format=torch.channels_last) and call.kwargs["more"]["scale"] is scale
