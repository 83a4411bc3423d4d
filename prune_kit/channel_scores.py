"""One score for each unit of channels, and the order in which groups give units up."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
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
        self._bins = np.concatenate(units) + 1  # bin 0 takes FIXED

    def reduce(self, values: Sequence[Tensor]) -> Tensor:
        return margins(pair_sums(values, signed=True).flat, self._shapes)

    def scores(self, evidence: Evidence, keep: np.ndarray) -> np.ndarray:
        assert evidence.l1 is not None
        criterion = evidence.criterion
        l1 = self._gather(margins(evidence.l1, self._shapes), "weights")
        if criterion == "l1":
            return l1
        if criterion == "random":
            return torch.rand(len(keep), generator=evidence.generator, dtype=torch.float64).numpy()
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
        sums = sums.cpu()  # the event's one synchronisation
        if not np.isfinite(values := sums.numpy()).all():
            check_finite(self._layers, sums.split(self._lengths), what)
        return np.bincount(self._bins, values, self._graph.sizes.sum() + 1)[1:]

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


def removal_order(graph: Graph, scores: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """All units, group by group: those already gone, then the rest from the lowest score up."""
    # A stable sort of floats would take a third of the event. Integers that rise with the scores, and end in the
    # unit's own number, have no ties and sort several times as fast.
    bits, low = np.where(keep, scores, -np.inf).view(np.int64), (1 << len(keep).bit_length()) - 1
    rising = np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)
    units = np.sort(rising & ~low | np.arange(len(keep))) & low
    groups = graph.group_of_unit[units].astype(np.min_scalar_type(len(graph.groups)))  # small enough for a radix sort
    return units[groups.argsort(kind="stable")]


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
