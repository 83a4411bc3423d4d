"""Batches to train on, without end, from all of the user's data but what is held out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import count

import torch

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.lengths import by_length, padded_length, trimmed, true_lengths
from prune_kit.model.example import Example
from prune_kit.model.modes import full_precision
from prune_kit.model.samples import bytes_in, pieces, rebatched, samples_in


class TrainingData:
    """`batch_size` is the usual one, and `work` that of a sample, as a fraction of the one that the budget counted."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self.work = batches, 1.0
        # A GPU is held up by launches, not by padding, and replays a step only for batches of one shape.
        self._sorts = batches.device.type == "cpu" and batches.divisible and _ignores_padding(batches)
        size, model = batches.budget.training_batch, batches.reference
        self._kept = batches.some(batches.fitted, batches.samples, size)
        if self._sorts:
            self._kept = list(self._batched(self._kept, torch.Generator().manual_seed(0)))
            counted = padded_length(batches.first, model) or 1
            positions = sum(samples_in(call) * (padded_length(call, model) or counted) for call in self._kept)
            self.work = positions / batches.samples / counted
        sizes = list(map(samples_in, self._kept))
        self.batch_size = max(sizes) if len(sizes) < 3 else round(batches.samples / len(sizes))

    def _batched(self, calls: Iterable[Example], generator: torch.Generator) -> Iterator[Example]:
        batches, size = self._batches, self._batches.budget.training_batch
        if self._sorts:
            return by_length(calls, batches.reference, size, generator)
        return rebatched(calls, size) if batches.divisible else iter(calls)

    def stream(self) -> Iterator[tuple[int | None, Example]]:
        """Each batch comes with a number by which it may return, or with None if there is no room to keep it.

        The samples that scoring kept come first, so that a short training never opens the loader again.
        """
        batches, budget, generator = self._batches, self._batches.budget, torch.Generator().manual_seed(0)
        kept, fresh = list(self._kept), self._batched(batches.reader.rest(), generator)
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


def _ignores_padding(batches: Batches) -> bool:
    """Whether the shortest sequence of the first padded batch gets the same answer without its padding."""
    model, objective = batches.reference, batches.objective
    for call in batches.fitted:
        if not ((lengths := true_lengths(call, model)) and (padded := padded_length(call, model))):
            return False
        if (shortest := min(lengths)) < padded:
            one = pieces(call, 1)[lengths.index(shortest)]
            try:
                with full_precision(batches.device):
                    loss = objective.loss(
                        *(objective.observed(each).run(model) for each in (trimmed(one, padded, shortest), one))
                    )
            except Exception:  # the user's forward can raise anything
                return False
            return loss is not None and float(loss) < 1e-6
    return False
