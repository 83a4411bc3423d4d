"""Groups that must keep the same fraction of their units are allocated as one: their first stands for them all."""

from __future__ import annotations

import copy

import numpy as np

from prune_kit.planning.costs import Cost
from prune_kit.planning.widths import WidthSteps


class Leaders:
    """The same problem with steps for each tie's first group alone. It is also that problem's `Cost`.

    A group whose `floor` is its whole width stays whole. Within a tie, such a group lies in a removed layer.
    """

    def __init__(self, steps: WidthSteps, cost: Cost, start: np.ndarray, floor: np.ndarray) -> None:
        self._all, self._cost, self._leader = steps, cost, steps.leader
        self._follows = floor < steps.sizes
        self.start, self.floor = steps.levelled(start), steps.levelled(floor)
        own = steps.leader[steps.group] == steps.group
        self.steps = copy.copy(steps)
        self.steps.group, self.steps.upper, self.steps.lower = steps.group[own], steps.upper[own], steps.lower[own]
        self.steps.leader = np.arange(len(steps.sizes))
        # Tied groups have equally many steps, so each step has its leader's at the same distance from the first.
        place = np.arange(len(steps.group)) - np.searchsorted(steps.group, steps.group)
        self._step_of = np.searchsorted(self.steps.group, steps.leader[steps.group]) + place
        self._ratios = steps.sizes / steps.sizes[steps.leader] * self._follows

    def widths(self, kept: np.ndarray) -> np.ndarray:
        """The widths of all groups, given those of each tie's first group."""
        sizes = self._all.sizes
        return np.where(self._follows, kept[self._leader] * sizes // sizes[self._leader], sizes)

    def summed(self, losses: np.ndarray) -> np.ndarray:
        """What one unit of a leader loses on each of its steps, together with the units that go with it."""
        return np.bincount(self._step_of, losses * self._ratios[self._all.group], len(self.steps.group))

    def averaged(self, priority: np.ndarray) -> np.ndarray:
        return self.summed(priority) / np.maximum(self.summed(np.ones(len(priority))), 1e-30)

    def total(self, kept: np.ndarray) -> float:
        return self._cost.total(self.widths(kept))

    def unit_costs(self, kept: np.ndarray, groups: np.ndarray, upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
        asked, members = np.nonzero((groups[:, None] == self._leader) & self._follows)
        sizes = self._all.sizes
        ends = (end[asked] * sizes[members] // sizes[groups[asked]] for end in (upper, lower))
        unit_costs = self._cost.unit_costs(self.widths(kept), members, *ends) * self._ratios[members]
        return np.bincount(asked, unit_costs, len(groups))
