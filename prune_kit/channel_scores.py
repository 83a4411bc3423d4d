"""One score for each unit of channels, and the order in which groups give units up."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prune_kit.calibration.second_order import unit_losses
from prune_kit.criteria import Criterion, distances_to_others, per_weight
from prune_kit.graph.groups import FIXED, Graph
from prune_kit.layers import Layer, check_finite, pair_sums
from prune_kit.ops import margins
from prune_kit.sharding import whole
from prune_kit.strategy import Evidence
from prune_kit.widths import Ladder

# These estimate a loss, so they compare across groups and can be set against what a unit costs.
LOSS_ESTIMATES = ("lamp", "taylor", "second_order")


class UnitScorer:
    """Adds up the rows of a unit's producers and the columns of its consumers."""

    def __init__(self, graph: Graph, layers: Sequence[Layer]) -> None:
        self._graph, self._layers = graph, layers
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
        return margins(pair_sums(values, signed=True).flat, self._shapes)

    def scores(self, evidence: Evidence, keep: np.ndarray) -> np.ndarray:
        assert evidence.l1 is not None
        criterion = evidence.criterion
        l1 = self._gather(margins(evidence.l1, self._shapes), "weights")
        if criterion == "l1":
            return l1
        if criterion == "random":
            return torch.rand(len(keep), generator=evidence.generator(), dtype=torch.float64).numpy()
        if callable(criterion) or criterion in ("l2", "lamp"):
            sums = self.reduce(per_weight(criterion, self._layers, evidence.weights))
            return self._gather(sums.sqrt() if criterion == "l2" else sums, "scores")
        if criterion == "taylor":
            taylor = evidence.taylor.scores(evidence.weights, self.reduce)
            partial = np.zeros_like(l1) if taylor is None else self._gather(taylor, "scores")
        elif criterion == "second_order":
            assert evidence.calibration is not None
            partial = unit_losses(evidence.calibration, self._graph, keep)
        else:
            partial = self._own_scores(criterion, evidence, keep)
        return self._filled_in(partial, l1, keep)

    def _gather(self, sums: Tensor, what: str) -> np.ndarray:
        if self._members.device != sums.device:
            self._members, self._starts = self._members.to(sums.device), self._starts.to(sums.device)
        # Unlike index_add, this adds in a fixed order on a GPU too.
        bags = F.embedding_bag(self._members, sums.unsqueeze(1), self._starts, mode="sum")
        values = bags.cpu().numpy()[:, 0].astype(np.float64)  # the event's one synchronisation
        if not math.isfinite(values.sum()):
            check_finite(self._layers, sums.split(self._lengths), what)
        return values[: self._units]

    def _own_scores(self, criterion: Criterion, evidence: Evidence, keep: np.ndarray) -> np.ndarray:
        graph, scores = self._graph, np.zeros(len(keep) + 1)
        for axis in graph.axes:
            tensor, use = evidence.tensors[axis.tensor], graph.weights.get(axis.tensor)
            if criterion == "bn_scale" and axis.tensor in graph.norm_scales:
                values = whole(tensor).abs()
            elif criterion == "fpgm" and use and axis.axis == use.output_axis:
                alive = torch.from_numpy(np.append(keep, True)[axis.units]).to(tensor.device)
                values = distances_to_others(whole(tensor).transpose(0, axis.axis), alive)
            else:
                continue
            check_finite([Layer(axis.tensor, ())], [values], "scores")
            np.add.at(scores, axis.units, values.float().cpu().numpy())
        return scores[:-1]

    def _filled_in(self, scores: np.ndarray, l1: np.ndarray, keep: np.ndarray) -> np.ndarray:
        """A group that the criterion can't see (frozen, or with no norm) goes by L1, at the others' mean level."""
        group = self._graph.group_of_unit
        seen = (np.bincount(group, scores * keep) > 0)[group]
        level = scores[seen & keep].mean() if seen.any() else 1.0
        return np.where(seen, scores, level * l1 / _group_means(self._graph, l1, keep)[group])


def _group_means(graph: Graph, scores: np.ndarray, keep: np.ndarray) -> np.ndarray:
    totals = np.bincount(graph.group_of_unit, np.abs(scores) * keep)
    return np.maximum(totals / np.bincount(graph.group_of_unit, keep), 1e-300)


class Ranking:
    """Orders all units, group by group: those already gone, then the rest from the lowest score up.

    A stable sort of floats would take most of an event. So it sorts integers, which have no ties: a unit's group in
    the top bits, then its score, then its place in the group.
    """

    def __init__(self, graph: Graph) -> None:
        self._first = np.repeat(graph.sizes.cumsum() - graph.sizes, graph.sizes)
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
    graph: Graph, ladder: Ladder, criterion: Criterion, scores: np.ndarray, keep: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """For each step of the ladder, the mean importance of the units that it removes, comparable across groups."""
    group, ends = graph.group_of_unit, graph.sizes.cumsum()
    means = _group_means(graph, scores, keep)
    relative = (scores * keep / means[group])[order]
    if criterion in ("lamp", "taylor"):
        # A unit's share of what is left of its group: the last few of a group are worth the most.
        running = relative.cumsum()
        relative = relative / np.maximum(running[ends - 1][group] - running + relative, 1e-12)
    if criterion == "taylor":
        level = means * np.bincount(group, keep)
    else:
        level = means if criterion == "second_order" else np.ones_like(means)
    running = np.concatenate([[0], relative.cumsum()])
    end = ends[ladder.group]
    losses = (running[end - ladder.lower] - running[end - ladder.upper]) / (ladder.upper - ladder.lower)
    return losses * level[ladder.group]
