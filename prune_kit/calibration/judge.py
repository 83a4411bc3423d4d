"""Compares models with the dense one, on data that was not fitted."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from torch import nn
from tqdm.auto import tqdm

from prune_kit.calibration.batches import Batches, blaming_the_batch
from prune_kit.calibration.budget import REPORT
from prune_kit.model.example import Example
from prune_kit.model.modes import full_precision
from prune_kit.model.nested import tensors_in
from prune_kit.model.samples import samples_in
from prune_kit.tasks.drift import Drift, Meter
from prune_kit.tasks.objective import Reading


class Judge:
    """By default on all held-out samples. The dense outputs are kept while they fit, and else computed each time."""

    def __init__(self, batches: Batches, calls: list[Example] | None = None, *, tf32: bool = False) -> None:
        self._batches, self._objective = batches, batches.objective
        self._calls = calls or batches.some(batches.judging, batches.budget.samples(REPORT))
        self._precision = partial(full_precision, batches.device, tf32=tf32)
        self._wanted: dict[int, Reading] = {}
        self._room = batches.budget.output_bytes // 2

    def _readings(self, model: nn.Module) -> Iterator[tuple[Example, Reading, Reading]]:
        for index, call in enumerate(tqdm(self._calls, "Judging", unit="batch", leave=False, delay=2, disable=None)):
            if (wanted := self._wanted.get(index)) is None:
                with blaming_the_batch():
                    wanted = self._objective.observed(call).run(self._batches.reference)
                if (size := sum(tensor.nbytes for tensor in tensors_in(wanted.values))) <= self._room:
                    self._wanted[index], self._room = wanted, self._room - size
            yield call, self._objective.observed(call, wanted).run(model), wanted

    def loss(self, model: nn.Module) -> float:
        """0 for a model with no outputs to compare, and infinite for one whose outputs no longer pair up."""
        total = 0.0
        with self._precision():
            for call, ours, wanted in self._readings(model):
                if (loss := self._objective.loss(ours, wanted)) is not None:
                    total += float(loss) * samples_in(call)
                elif any(True for _ in self._objective.pairs(wanted, wanted)):
                    return math.inf
        return math.inf if math.isnan(total) else total / sum(map(samples_in, self._calls))

    def drift(self, model: nn.Module) -> Drift | None:
        """None if no output can be compared."""
        meter = Meter(self._objective)
        with self._precision():
            for call, ours, wanted in self._readings(model):
                unled = self._objective.observed(call).run(model) if self._objective.picks_rows else None
                meter.add(ours, wanted, samples_in(call), unled)
        return meter.drift(held_out=bool(self._batches.held_out))
