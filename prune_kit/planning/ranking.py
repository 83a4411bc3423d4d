"""The order in which groups give up their units, and what each step down in width loses."""

from __future__ import annotations

import numpy as np

from prune_kit.graph.groups import Graph
from prune_kit.importance.criteria import Criterion
from prune_kit.importance.units import GroupTotals
from prune_kit.planning.widths import WidthSteps


class Ranking:
    """Orders all units, group by group: those already gone, then the rest from the lowest score up.

    A stable sort of floats would take most of an event. So it sorts integers, which have no ties: a unit's group in
    the top bits, then its score, then its place in the group.
    """

    def __init__(self, graph: Graph) -> None:
        self._first = np.repeat(graph.starts, graph.sizes)
        self._place = np.arange(len(self._first)) - self._first
        self._sizes, self._shift = graph.sizes, len(graph.groups).bit_length() + 1
        self._low = (1 << int(graph.sizes.max()).bit_length()) - 1
        self._frame = graph.group_of_unit << (64 - self._shift) | self._place

    def order(self, scores: np.ndarray, keep: np.ndarray) -> np.ndarray:
        keys = np.where(keep, scores, -np.inf).view(np.int64)
        keys ^= keys >> 63 & (2**63 - 1)  # a negative float's bits fall as it rises
        keys >>= self._shift
        keys &= ~self._low
        keys += self._frame
        keys.sort()
        return (keys & self._low) + self._first

    def highest(self, order: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """True for the last `counts` units of each group's order."""
        keep = np.empty(len(order), dtype=bool)
        keep[order] = self._place >= (self._sizes - counts).repeat(self._sizes)
        return keep


def step_losses(
    graph: Graph, steps: WidthSteps, criterion: Criterion, scores: np.ndarray, keep: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """For each step down in width, the mean importance of the units that it removes, comparable across groups."""
    groups = GroupTotals(graph, scores, keep)
    relative, level = criterion.across_groups((scores * keep / groups.means[graph.group_of_unit])[order], groups)
    running = np.concatenate([[0], relative.cumsum()])
    end = graph.sizes.cumsum()[steps.group]
    losses = (running[end - steps.lower] - running[end - steps.upper]) / (steps.upper - steps.lower)
    return losses * level[steps.group]
