"""One score for each unit of channels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prune_kit.graph.groups import FIXED, Axis, Graph
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.model.layers import Layer, check_finite, pair_sums
from prune_kit.ops import row_column_sums


class UnitScorer:
    """Adds up the rows of a unit's producers and the columns of its consumers."""

    def __init__(self, graph: Graph, layers: Sequence[Layer]) -> None:
        self.graph, self.layers = graph, layers
        self._shapes = [(layer.shape[0], layer.shape[1], layer.groups) for layer in layers]
        self._lengths = [rows + groups * columns for rows, columns, groups in self._shapes]
        units = []
        for layer in layers:
            rows, columns = (graph.units_on.get((layer.weight, a), np.full(layer.shape[a], FIXED)) for a in (0, 1))
            units += [rows, np.tile(columns, layer.groups)]
        bags, self._units = np.concatenate(units), int(graph.sizes.sum())
        # What is no unit must still show a NaN. Each gets a bag of its own, since one thread adds up a whole bag.
        bags[bags == FIXED] = self._units + np.arange((bags == FIXED).sum())
        self._members = torch.from_numpy(bags.argsort(kind="stable")).int()
        self._starts = torch.from_numpy(np.append(0, np.bincount(bags).cumsum()[:-1])).int()

    def reduce(self, values: Sequence[Tensor]) -> Tensor:
        return row_column_sums(pair_sums(values, signed=True).flat, self._shapes)

    def l1(self, inputs: ScoringInputs) -> np.ndarray:
        assert inputs.l1 is not None
        return self.gather(row_column_sums(inputs.l1, self._shapes), "weights")

    def gather(self, sums: Tensor, what: str) -> np.ndarray:
        if self._members.device != sums.device:
            self._members, self._starts = self._members.to(sums.device), self._starts.to(sums.device)
        # Unlike index_add, this adds in a fixed order on a GPU too.
        bags = F.embedding_bag(self._members, sums.unsqueeze(1), self._starts, mode="sum")
        values = bags.cpu().numpy()[:, 0].astype(np.float64)  # the event's one synchronisation
        if not math.isfinite(values.sum()):
            check_finite(self.layers, sums.split(self._lengths), what)
        return values[: self._units]

    def along_axes(self, scores: Iterable[tuple[Axis, Tensor]]) -> np.ndarray:
        """Add up scores that are given for each position of some tensors' axes."""
        totals = np.zeros(self._units + 1)
        for axis, values in scores:
            check_finite([Layer(axis.tensor, ())], [values], "scores")
            np.add.at(totals, axis.units, values.float().cpu().numpy())
        return totals[:-1]

    def filled_in(self, scores: np.ndarray, l1: np.ndarray, keep: np.ndarray) -> np.ndarray:
        """A group that the criterion can't see (frozen, or with no norm) goes by L1, at the others' mean level."""
        group = self.graph.group_of_unit
        seen = (np.bincount(group, scores * keep) > 0)[group]
        level = scores[seen & keep].mean() if seen.any() else 1.0
        return np.where(seen, scores, level * l1 / GroupTotals(self.graph, l1, keep).means[group])


class GroupTotals:
    """The count and the mean score of the units that each group has left."""

    def __init__(self, graph: Graph, scores: np.ndarray, keep: np.ndarray) -> None:
        self._graph, self.counts = graph, graph.count_by_group(keep)
        self.means = np.maximum(np.add.reduceat(np.abs(scores) * keep, graph.starts) / self.counts, 1e-300)

    def shares_of_rest(self, ordered: np.ndarray) -> np.ndarray:
        """Each unit's share of what is left of its group when its turn comes: the last few are worth the most."""
        running = ordered.cumsum()
        ends = running[self._graph.sizes.cumsum() - 1][self._graph.group_of_unit]
        return ordered / np.maximum(ends - running + ordered, 1e-12)
