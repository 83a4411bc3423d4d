"""Batches to train on, without end, from all of the user's data but what is held out."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

import torch

from prune_kit.calibration.batches import Batches
from prune_kit.model.example import Example
from prune_kit.model.samples import bytes_in, rebatched


def training_stream(batches: Batches) -> Iterator[tuple[int | None, Example]]:
    """Each batch comes with a number by which it may return, or with None if there is no room to keep it.

    The samples that scoring kept come first, so that a short training never opens the loader again.
    """
    budget, generator = batches.budget, torch.Generator().manual_seed(0)
    kept, fresh = batches.some(batches.fitted, batches.samples, budget.training_batch), batches.reader.rest()
    fresh = rebatched(fresh, budget.training_batch) if batches.divisible else fresh
    room = budget.data_bytes - sum(map(bytes_in, kept + batches.held_out))
    start, reuse, order = len(kept) * budget.machine.reuse, budget.machine.reuse, list[int]()
    for step in count():
        if step >= start and not step % reuse and (call := next(fresh, None)):
            if (room := room - bytes_in(call)) >= 0:
                kept.append(call)
            yield (len(kept) - 1 if room >= 0 else None), call
        else:
            order = order or torch.randperm(len(kept), generator=generator).tolist()
            yield (number := order.pop()), kept[number]
