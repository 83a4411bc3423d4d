"""The fraction of the dense cost that a choice leaves, counted or timed, and the widths that bring it to a budget."""

from __future__ import annotations

from dataclasses import replace
from typing import Protocol

import numpy as np

from prune_kit.latency.timer import Timer
from prune_kit.planning.allocation import Allocator
from prune_kit.planning.choices import Choice, Counts, Dimensions
from prune_kit.planning.speedup import Trial, WidthSearch, too_slow
from prune_kit.planning.widths import ROUNDING
from prune_kit.runtimes.runtime import Runtime


class ChoiceCosts(Protocol):
    is_slow: bool
    """Whether each fraction takes a compile or an export."""

    def fraction(self, choice: Choice, near: float | None = None) -> float:
        """The fraction of the dense cost that is left. A result close to `near` is timed more precisely."""
        ...

    def rough_fraction(self, choice: Choice) -> float:
        """An estimate of `fraction` that is good enough for ranking, and needs no compile or export."""
        ...

    def narrowed(self, choice: Choice, budget: float, losses: np.ndarray) -> Choice | None:
        """`choice` with the widths that leave the fraction `budget`, or None if no widths do."""
        ...

    def guess_narrowed(self, choice: Choice, budget: float, losses: np.ndarray) -> Choice | None:
        """Where `narrowed` is slow, a quick guess at it that errs on the wide side."""
        ...

    def check_reach(self, budget: float) -> None: ...


class CountedCosts:
    is_slow = False

    def __init__(self, dimensions: Dimensions, counts: Counts, name: str) -> None:
        self._dimensions, self._counts, self._name = dimensions, counts, name
        self._dense = max(counts.total(self._name, Choice()), 1)

    def fraction(self, choice: Choice, near: float | None = None) -> float:
        return self._counts.total(self._name, choice) / self._dense / ROUNDING

    def rough_fraction(self, choice: Choice) -> float:
        return self.fraction(choice)

    def narrowed(self, choice: Choice, budget: float, losses: np.ndarray) -> Choice | None:
        widths, floor = self._dimensions.widths, self._dimensions.narrowest(choice)
        assert widths is not None
        if self.fraction(choice._replace(kept=tuple(floor.tolist()))) > budget:
            return None
        allocator = Allocator(widths.steps, self._counts.costs(choice)[self._name], widths.graph.sizes, floor)
        evenly, amount = self._dimensions.options.scope == "layer", budget * self._dense
        return choice._replace(
            kept=tuple((allocator.evenly(amount) if evenly else allocator.by_loss(amount, losses, True)).tolist())
        )

    def guess_narrowed(self, choice: Choice, budget: float, losses: np.ndarray) -> Choice | None:
        return None

    def check_reach(self, budget: float) -> None:
        if (lowest := self.fraction(self._dimensions.smallest())) > budget:
            options, whole = self._dimensions.options, self._dimensions.protected
            reasons = "".join(f"\n  {entry.name}: {entry.reason}" for entry in whole[:5])
            raise options.unreachable(lowest, f"That is with dimensions={list(options.dimensions)}.{reasons}")


class TimedCosts:
    def __init__(self, dimensions: Dimensions, counts: Counts) -> None:
        analysis, widths, options = dimensions.analysis, dimensions.widths, dimensions.options
        self._dimensions, self._macs = dimensions, CountedCosts(dimensions, counts, "keep_macs")
        self._timer = Timer(
            analysis.model, analysis.example, widths.graph if widths else None, options.runtime, options.effort
        )
        self._timed: dict[Choice, tuple[float, bool]] = {Choice(): (1.0, True)}  # and whether that was precise
        self.is_slow = Runtime.of(options.runtime).kind.builds_slowly

    def rough_fraction(self, choice: Choice) -> float:
        return self._macs.fraction(choice) if self.is_slow else self.fraction(choice)

    def fraction(self, choice: Choice, near: float | None = None) -> float:
        def is_near(speedup: float) -> bool:
            return near is not None and 0.97 < speedup * near < 1.1

        speedup, precise = self._timed.get(choice, (None, False))
        if speedup is None or (is_near(speedup) and not precise):
            plan, variants = self._dimensions.structure(choice), self._timer.variants
            with self._timer.running():
                model = variants.narrowed(np.array(choice.kept), plan) if choice.kept else variants.edited(plan)
                speedup = self._timer.speedup(self._timer.clock(model), is_near)
            self._timed[choice] = speedup, is_near(speedup)
        return 1 / speedup

    def narrowed(self, choice: Choice, budget: float, losses: np.ndarray) -> Choice | None:
        dimensions, widths = self._dimensions, self._dimensions.widths
        assert widths is not None
        start, plan = Trial(widths.graph.sizes, 1 / self.fraction(choice)), dimensions.structure(choice)
        with self._timer.running():
            search = WidthSearch(
                self._timer, widths.graph, widths.steps, 1 / budget, plan, start, dimensions.narrowest(choice)
            )
            if search.floor.speedup < 1 / budget:
                return None
            kept, speedup = search.run(losses, True)
        self._timed[choice := choice._replace(kept=tuple(kept.tolist()))] = speedup, True
        return choice

    def guess_narrowed(self, choice: Choice, budget: float, losses: np.ndarray) -> Choice | None:
        """Assume that time falls in proportion to MACs. It usually falls less, so these widths are too wide."""
        return self._macs.narrowed(choice, self._macs.fraction(choice) * budget / self.fraction(choice), losses)

    def check_reach(self, budget: float) -> None:
        if (lowest := self.fraction(self._dimensions.smallest(), budget)) > budget:
            options = replace(self._dimensions.options, speedup=round(1 / budget, 6))
            raise too_slow(options, len(self._dimensions.protected), 1 / lowest, self._timer.dense_seconds)
