"""The widths that lose the least importance for a given saving in predicted time."""

from __future__ import annotations

import heapq

import numpy as np

from prune_kit.latency.model import LatencyModel
from prune_kit.latency.probes import rungs
from prune_kit.widths import EVEN_SHARE, Ladder

MOST_RUNGS = 64


class Selector:
    def __init__(self, latency: LatencyModel, ladder: Ladder, losses: np.ndarray) -> None:
        self._latency, self._ladder = latency, ladder
        groups = range(len(ladder.sizes))
        self._rungs = [rungs(ladder, group) for group in groups]
        # Units that are already zero are worth nothing, but a ratio needs a price.
        losses = np.maximum(losses, 1e-9 * (losses.max() or 1))
        self._lost = [np.append(0, losses[ladder.group == group].cumsum()) for group in groups]

    def between(self, wide: np.ndarray, narrow: np.ndarray, saving: float, slack: float) -> np.ndarray | None:
        """Widths strictly between the two that save `saving` to `saving + slack` seconds on `wide`, if any do."""
        floor = self._floor(wide, narrow, saving)
        kept = self._widen(self._descend(wide, floor, saving, slack), wide, saving)
        if not (np.array_equal(kept, wide) or np.array_equal(kept, narrow)):
            return kept
        # The model sees no step in between, but the timings do.
        ladder = self._ladder
        steps = np.flatnonzero((ladder.upper <= wide[ladder.group]) & ladder.down_to(narrow))
        taken = steps[np.argsort(ladder.evenly()[steps], kind="stable")[: len(steps) // 2]]
        return np.minimum(wide, ladder.after(taken)) if len(taken) else None

    def _floor(self, wide: np.ndarray, narrow: np.ndarray, saving: float) -> np.ndarray:
        ladder = self._ladder

        def at_least(share: float) -> np.ndarray:
            return np.clip(ladder.at_least(share * ladder.sizes), narrow, wide)

        shares = 0.98 ** np.arange(250)
        even = next((share for share in shares if self._latency.saved(wide, at_least(share)) >= saving), 0.0)
        return at_least(EVEN_SHARE * even)

    def _moves(self, kept: np.ndarray, group: int, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rungs from the group's own, left out, to `limit`, with the seconds saved and the importance lost."""
        units, lost = self._rungs[group], self._lost[group]
        here = units == kept[group]
        chosen = np.flatnonzero((units >= min(limit, kept[group])) & (units <= max(limit, kept[group])) & ~here)
        if len(chosen) > MOST_RUNGS:  # the roundest ones, which are the likeliest steps
            chosen = chosen[np.argsort(-(units & -units)[chosen], kind="stable")[:MOST_RUNGS]]
        return units[chosen], self._latency.saved_by_group(kept, group, units[chosen]), lost[chosen] - lost[here]

    def _descend(self, wide: np.ndarray, floor: np.ndarray, saving: float, slack: float) -> np.ndarray:
        """Take the move that saves the most for what it loses. A move may skip rungs, so it ends on a step."""
        kept = wide.copy()
        # A move only gets worse as its neighbours narrow, so only the head of the queue needs pricing again.
        queue = [(-np.inf, group) for group in range(len(kept))]
        while queue and saving > 0:
            group = heapq.heappop(queue)[1]
            units, saved, lost = self._moves(kept, group, floor[group])
            worth = np.where(saved <= saving + slack, saved / lost, 0)
            if not (worth > 0).any():
                continue
            best = worth.argmax()
            if not queue or -worth[best] <= queue[0][0]:
                kept[group], saving = units[best], saving - saved[best]
            heapq.heappush(queue, (-worth[best], group))
        if saving <= 0:
            return kept
        # Only steps that overshoot are left: take the smallest. Where none is enough alone, all go.
        enough = [
            (seconds, -width, group)
            for group in range(len(kept))
            for width, seconds, _ in zip(*self._moves(kept, group, floor[group]))
            if seconds >= saving
        ]
        if not enough:
            return floor.copy()
        _, negated, group = min(enough)
        kept[group] = -negated
        return kept

    def _widen(self, kept: np.ndarray, wide: np.ndarray, saving: float) -> np.ndarray:
        """Spend what was saved beyond `saving` on the widenings that win back the most."""
        while True:
            spare = max(self._latency.saved(wide, kept) - saving, 0)
            fitting = [
                (lost, group, width)
                for group in np.flatnonzero(kept < wide).tolist()
                for width, seconds, lost in zip(*self._moves(kept, group, wide[group]))
                if -seconds <= spare
            ]
            if not fitting:
                return kept
            _, group, kept[group] = min(fitting)
