"""Pruned models for any number of speed-ups, from one analysis, one calibration and one set of timings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.engine import Engine
from prune_kit.model.copying import plain_copy
from prune_kit.model.example import Example
from prune_kit.model.naming import named_tensors
from prune_kit.options import Options
from prune_kit.planning.choice_costs import TimedCosts
from prune_kit.planning.choices import Choice, Counts, Dimensions
from prune_kit.planning.planner import Planner
from prune_kit.recovery.repair import Repaired
from prune_kit.storage.pretrained.saving import take_over_saving


def same_weights(one: nn.Module, other: nn.Module) -> bool:
    ours, theirs = named_tensors(one), named_tensors(other)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


class Candidates:
    """`speedup` in `options` is a placeholder: each request names its own."""

    def __init__(self, model: nn.Module, example: Example, calibration: Iterable[Any], options: Options) -> None:
        engine = Engine(plain_copy(model), example, options)
        self._dimensions = dimensions = Dimensions(engine.analysis, options, engine.analysis.limits(options.limits))
        self._repair, self._costs = (
            engine.refitter.repair(engine.refitter.batches(calibration)),
            TimedCosts(dimensions, Counts(dimensions)),
        )
        inputs = engine.scorer.inputs(self._repair.batches)
        self._planner = Planner(dimensions, self._costs, self._repair, engine.scorer.criterion(True), inputs)
        self.dense, self.batches, self.judge = engine.model, self._repair.batches, self._planner.judge

    def furthest(self) -> float:
        return 1 / self._costs.fraction(self._dimensions.smallest())

    def pruned(self, speedup: float) -> tuple[nn.Module, float, str]:
        """The model, its measured speed-up, and what was cut."""

        def attempt() -> tuple[Choice, Repaired]:
            choice, start = self._planner.best(1 / speedup)
            return choice, self._repair.recovered(start)

        choice, repaired = self._repair.batches.retrying(attempt)
        if not repaired.cut.masks_anything:
            repaired.cut.resizing.apply(alone := plain_copy(self._repair.batches.reference))
            if same_weights(repaired.model, alone):  # new norm statistics would only make it look like another model
                return self._built(choice, {})
        return self._built(choice, self._repair.changes(repaired))

    def resized(self, speedup: float) -> tuple[nn.Module, float, str] | None:
        """What a user would get from smaller images, with no pruning and no recovery."""
        choice = self._planner.baseline(1 / speedup)
        return self._built(choice, {}) if choice else None

    def _built(self, choice: Choice, changes: Mapping[str, Tensor]) -> tuple[nn.Module, float, str]:
        dimensions, model, widths = self._dimensions, plain_copy(self.dense), self._dimensions.widths
        dimensions.masking(choice).apply(model)
        tensors = named_tensors(model)
        for name, values in changes.items():
            tensors[name].copy_(values)
        parts = [one.phrase(level) for one, level in dimensions.chosen(choice)]
        keep = self._planner.keep(choice)
        with widths.keeping(keep) if widths and keep is not None else nullcontext():
            if widths and keep is not None:
                parts.append(f"{widths.totals()['sparsity']:.0%} of the channels removed")
            if choice.kept or dimensions.zeroed(choice):
                dimensions.check_shrink(choice, model)
            dimensions.shrinking(choice).apply(model)
        take_over_saving(model)
        return model, 1 / self._costs.fraction(choice), ", ".join(parts)
