"""The one way from a budget, in MACs, parameters, channels or seconds, to each group's width."""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np

from prune_kit.planning.costs import Cost
from prune_kit.planning.ties import Leaders
from prune_kit.planning.widths import ROUNDING, WidthSteps

CLOSE_ENOUGH = 0.02  # of the dense cost; a wider gap below the budget is worth a longer search
# A free choice would nearly empty the layers that cost the most for their importance, which are the early ones.
# So no group keeps less than this fraction of what it would keep if all groups were cut alike.
EVEN_FRACTION = 0.75
MEASURED_EVEN_FRACTION = 0.5  # where losses were measured at the model's output, and so deserve more trust
DEEP_CUT = 1 / 6  # of the units kept. Losses are measured in a mostly whole model, and say little this far down.
# What a unit costs depends on its neighbours' widths, so a deep cut recomputes the costs at each such factor.
STAGE = 0.7
MOST_ABOVE_EVEN = 1.1


@dataclass(frozen=True)
class Allocator:
    """Goes down from `start`, to no less than `floor`, and lands as little under a budget as the steps allow.

    An impossible budget gives `floor`. `slack` is the allowed gap under the budget, as a fraction of the dense cost.
    """

    steps: WidthSteps
    cost: Cost
    start: np.ndarray
    floor: np.ndarray
    slack: float = CLOSE_ENOUGH

    def evenly(self, budget: float) -> np.ndarray:
        """What coarse steps leave of the budget is shared out. One group takes it all only if nothing else lands."""
        if self.steps.is_tied:
            leaders, allocator = self._for_leaders()
            return leaders.widths(allocator.evenly(budget))
        steps, cost, priority = self.steps, self.cost, self.steps.evenly()

        def cut_by(fraction: float) -> np.ndarray:
            return np.minimum(self.start, steps.after((priority <= fraction) & steps.down_to(self.floor)))

        fractions = [0.0, *np.unique(priority)]
        fits = bisect_left(
            fractions, True, hi=len(fractions) - 1, key=lambda fraction: cost.total(cut_by(fraction)) <= budget
        )
        kept = replace(self, start=cut_by(1 - MOST_ABOVE_EVEN * (1 - fractions[fits]))).in_order(budget, priority)
        lands = cost.total(kept) >= budget - self.slack * cost.total(steps.sizes)
        return kept if lands else max(kept, self.in_order(budget, priority), key=cost.total)

    def by_loss(self, budget: float, losses: np.ndarray, measured: bool) -> np.ndarray:
        """The steps that lose the least for what they save go first. `losses` is for a unit on each step."""
        if self.steps.is_tied:
            leaders, allocator = self._for_leaders()
            return leaders.widths(allocator.by_loss(budget, leaders.summed(losses), measured))
        steps, cost, even, kept = self.steps, self.cost, self.evenly(budget), self.start
        fraction = MEASURED_EVEN_FRACTION if measured and even.sum() > DEEP_CUT * steps.sizes.sum() else EVEN_FRACTION
        floor = np.maximum(self.floor, steps.at_least(fraction * even))
        stages = max(1, math.ceil(math.log(max(budget, cost.total(even)) / cost.total(kept), STAGE)))
        for remaining in reversed(range(stages)):
            unit_costs = cost.unit_costs(kept, steps.group, steps.upper, steps.lower)
            stage = replace(self, start=kept, floor=floor)
            kept = stage.in_order(budget / STAGE**remaining, self._loss_per_cost(losses, unit_costs, kept))
        close = budget - self.slack * cost.total(steps.sizes)
        lands = min(cost.total(even), close) <= cost.total(kept) <= budget * ROUNDING
        return self._with_free_units(kept if lands else even)

    def _for_leaders(self) -> tuple[Leaders, Allocator]:
        leaders = Leaders(self.steps, self.cost, self.start, self.floor)
        return leaders, Allocator(leaders.steps, leaders, leaders.start, leaders.floor, self.slack)

    def _with_free_units(self, kept: np.ndarray) -> np.ndarray:
        """Widen a group wherever that costs nothing, as up to the edge of a hardware tile."""
        steps = self.steps
        taken = steps.down_to(kept) & (steps.upper <= self.start[steps.group])
        groups, upper = steps.group[taken], steps.upper[taken]
        free = self.cost.unit_costs(kept, groups, upper, kept[groups]) <= 0
        for group, width in zip(groups[free], upper[free]):
            wider = kept.copy()
            wider[group] = max(width, kept[group])
            kept = wider if self.cost.total(wider) <= self.cost.total(kept) * ROUNDING else kept
        return kept

    def _loss_per_cost(self, losses: np.ndarray, unit_costs: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """Where a later step loses less for its saving, as at a hardware tile's edge, the steps up to it merge."""
        steps, ratios = self.steps, losses / np.maximum(unit_costs, 1e-30)
        if ((np.diff(ratios) >= 0) | (np.diff(steps.group) > 0)).all():
            return ratios
        ahead, units = np.flatnonzero(steps.lower < kept[steps.group]), steps.upper - steps.lower
        runs: list[tuple[int, int, float, float]] = []  # group, steps, loss, saving
        for group, lost, saved in zip(steps.group[ahead], (losses * units)[ahead], (unit_costs * units)[ahead]):
            count = 1
            while runs and runs[-1][0] == group and (runs[-1][3] <= 0 or lost * runs[-1][3] < runs[-1][2] * saved):
                _, more, more_lost, more_saved = runs.pop()
                count, lost, saved = count + more, lost + more_lost, saved + more_saved
            runs.append((group, count, lost, saved))
        pooled = [lost / saved if saved > 0 else math.inf for _, _, lost, saved in runs]
        ratios[ahead] = np.repeat(pooled, [count for _, count, _, _ in runs])
        return ratios

    def in_order(self, budget: float, priority: np.ndarray) -> np.ndarray:
        """The lowest priority goes first. Priorities must not fall along a group's steps."""
        if self.steps.is_tied:
            leaders, allocator = self._for_leaders()
            return leaders.widths(allocator.in_order(budget, leaders.averaged(priority)))
        steps, cost, start = self.steps, self.cost, self.start
        budget *= ROUNDING
        allowed = steps.down_to(self.floor)
        best = self._descend(budget, priority, start, allowed)
        wanted = budget - self.slack * cost.total(steps.sizes)
        if cost.total(best) >= wanted:
            return best
        # Steps are coarse here. Pin one group at another width, nearest first, and let the others make up for it.
        pins = {pin for widths in (steps.upper, steps.lower) for pin in zip(steps.group[allowed], widths[allowed])}
        for group, width in sorted(pins, key=lambda pin: (abs(pin[1] - best[pin[0]]) / steps.sizes[pin[0]], pin))[:64]:
            pinned = start.copy()
            pinned[group] = min(width, start[group])
            other = self._descend(budget, priority, pinned, allowed & (steps.group != group))
            if cost.total(best) < cost.total(other) <= budget:
                best = other
            if cost.total(best) >= wanted:
                break
        return best

    def _descend(self, budget: float, priority: np.ndarray, start: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        steps, cost = self.steps, self.cost
        free = np.flatnonzero((steps.lower < start[steps.group]) & allowed)
        order = free[np.argsort(priority[free], kind="stable")]
        groups, lowers = steps.group[order], steps.lower[order]
        drops = np.minimum(steps.upper[order], start[groups]) - lowers

        def after_first(count: int) -> np.ndarray:
            return start - np.bincount(groups[:count], drops[:count], len(start)).astype(np.int64)

        low, high = 0, len(order)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if cost.total(after_first(middle)) <= budget else (middle + 1, high)

        # The last step overshoots. Undo the latest steps that still fit, each only while it is its group's last.
        kept, groups, drops, lowers = after_first(low), groups[:low], drops[:low], lowers[:low]
        unit_costs = cost.unit_costs(kept, groups, lowers + drops, lowers) * drops
        undoable = np.ones(low, dtype=bool)
        while True:
            candidates = np.flatnonzero(undoable & (unit_costs <= budget - cost.total(kept)) & (lowers == kept[groups]))
            if not len(candidates):
                return kept
            step = candidates[-1]
            undoable[step] = False
            kept[groups[step]] += drops[step]
            if cost.total(kept) > budget:
                kept[groups[step]] -= drops[step]
