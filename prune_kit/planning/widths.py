"""The widths that each group may take."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from itertools import pairwise

import numpy as np

from prune_kit.graph.groups import Graph
from prune_kit.model.naming import layer_name

ROUNDING = 1 + 1e-12


class WidthSteps:
    """The widths that each group may take, as steps from `upper` down to `lower` units.

    A group's steps are next to each other in the arrays, widest first. `round_to` is one number, or one for each group.
    A group of another dimension than `dimensions` has no steps.
    """

    def __init__(
        self,
        graph: Graph,
        round_to: int | np.ndarray,
        min_channels: int,
        max_sparsity: Mapping[str, float],
        dimensions: Collection[str] = ("channels", "heads"),
    ) -> None:
        self.sizes = graph.sizes
        per_unit = np.zeros_like(self.sizes)
        for axis in graph.axes:
            if axis.tensor in graph.weights:
                for index, positions in graph.positions_per_unit(axis).items():
                    per_unit[index] = math.gcd(per_unit[index], positions)
        limits = {layer_name(name): limit for name, limit in max_sparsity.items()}
        self.strides = round_to // np.gcd(round_to, per_unit)
        rungs: list[list[int]] = []
        for index, group in enumerate(graph.groups):
            size, stride = len(group.units), self.strides[index]
            limit = min(limits.get(layer, 1.0) for layer in group.layers) if group.dimension in dimensions else 0
            fewest = max(math.ceil(min_channels / group.channels_per_unit), size - math.floor(size * limit * ROUNDING))
            rungs.append([size, *range((size - 1) // stride * stride, fewest - 1, -stride)])
        self.leader = np.arange(len(rungs))  # the first group of each group's tie
        for tie in graph.ties:
            allowed = [{units * tie.whole / rungs[index][0] for units in rungs[index]} for index in tie.groups]
            levels = sorted({tie.whole, *tie.levels}.intersection(*allowed), reverse=True)
            for index in tie.groups:
                rungs[index] = [rungs[index][0] * int(level) // tie.whole for level in levels]
                self.leader[index] = tie.groups[0]
        self.minimum = np.array([own[-1] for own in rungs], dtype=np.int64)
        steps = [(index, upper, lower) for index, own in enumerate(rungs) for upper, lower in pairwise(own)]
        self.group, self.upper, self.lower = np.array(steps, dtype=np.int64).reshape(-1, 3).T

    def evenly(self, floor: np.ndarray | int = 0) -> np.ndarray:
        """An order of steps in which all groups close the same fraction of their distance to `floor`."""
        return (self.sizes[self.group] - (self.upper + self.lower) / 2) / np.maximum(self.sizes - floor, 1)[self.group]

    def part_way(self, final: np.ndarray, progress: float) -> np.ndarray:
        """The allowed widths nearest to `progress` of the way down to `final`."""
        return final if progress >= 1 else self.after(self.down_to(final) & (self.evenly(final) <= progress))

    def after(self, steps: np.ndarray) -> np.ndarray:
        """The widths once the chosen steps have been taken."""
        kept = self.sizes.copy()
        np.minimum.at(kept, self.group[steps], self.lower[steps])
        return self.levelled(kept) if self.is_tied else kept

    @property
    def is_tied(self) -> bool:
        return bool((self.leader != np.arange(len(self.leader))).any())

    def levelled(self, kept: np.ndarray) -> np.ndarray:
        """Each tied group as narrow as the narrowest of its tie."""
        fractions = np.ones(len(kept))
        np.minimum.at(fractions, self.leader, kept / self.sizes)
        return np.rint(fractions[self.leader] * self.sizes).astype(np.int64)

    def down_to(self, floor: np.ndarray) -> np.ndarray:
        """Which steps stay at or above `floor`."""
        return self.lower >= floor[self.group]

    def at_least(self, units: np.ndarray) -> np.ndarray:
        """The narrowest allowed widths that are no less than `units`."""
        return self.after(self.down_to(units))

    def at_most(self, units: np.ndarray) -> np.ndarray:
        """The widest allowed widths that are no more than `units`."""
        return np.minimum(self.after(self.upper > units[self.group]), units)

    def rising(self, priority: np.ndarray) -> np.ndarray:
        """Undo any dips that rounding left along a group's steps."""
        # Complex numbers compare by their real part first, so each group starts anew.
        pairs = self.group.astype(np.complex128)
        pairs.imag = priority
        return np.maximum.accumulate(pairs).imag
