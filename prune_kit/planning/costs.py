"""What a model costs as a function of how many units each group keeps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from torch import nn

from prune_kit.graph.groups import Axis, Graph, terms_in_units, units_by_id
from prune_kit.graph.tracer import Tracer
from prune_kit.model.naming import is_within, layer_name, plain_name


class Cost(Protocol):
    def total(self, kept: np.ndarray) -> float: ...

    def unit_costs(self, kept: np.ndarray, groups: np.ndarray, upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
        """What a unit saves on each step of a group from `upper` to `lower`, while the other groups stay at `kept`."""
        ...


class TensorCost:
    """A cost made of terms that each scale with the size of one tensor, as MACs and parameters do.

    A weight's size is the product of its two widths, so coupled inputs and outputs are counted exactly.
    `other_axes` are those of terms that belong to no tensor of the model, such as attention's.
    """

    def __init__(self, graph: Graph, dense: float, terms: Mapping[str, float], other_axes: Sequence[Axis] = ()) -> None:
        axes = [axis for axis in (*graph.axes, *other_axes) if terms.get(axis.tensor)]
        term_of = {name: index for index, name in enumerate(dict.fromkeys(axis.tensor for axis in axes))}
        self._sizes = graph.sizes
        self._terms = np.array([terms[name] for name in term_of], dtype=np.float64)
        self._fixed = dense - self._terms.sum()
        self._term_of_axis = np.array([term_of[axis.tensor] for axis in axes], dtype=np.int64)
        fractions = [
            (index, group, positions / len(axis.units))
            for index, axis in enumerate(axes)
            for group, positions in graph.positions_per_unit(axis).items()
        ]
        table = np.array(fractions).reshape(-1, 3)
        self._axis, self._group = table[:, 0].astype(np.int64), table[:, 1].astype(np.int64)
        self._fraction = table[:, 2]

    def _evaluate(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The fraction left of each axis, and the cost of each term."""
        left = 1 - np.bincount(self._axis, self._fraction * (self._sizes - kept)[self._group], len(self._term_of_axis))
        terms = self._terms.copy()
        np.multiply.at(terms, self._term_of_axis, left)
        return left, terms

    def total(self, kept: np.ndarray) -> float:
        return float(self._fixed + self._evaluate(kept)[1].sum())

    def marginal(self, kept: np.ndarray) -> np.ndarray:
        """What one more unit costs in each group."""
        left, terms = self._evaluate(kept)
        per_axis = terms[self._term_of_axis] / left
        return np.bincount(self._group, per_axis[self._axis] * self._fraction, len(self._sizes))

    def unit_costs(self, kept: np.ndarray, groups: np.ndarray, upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
        return self.marginal(kept)[groups]


def mac_cost(graph: Graph, tracer: Tracer | None = None) -> TensorCost:
    """The MACs at any widths. A trace may be of a smaller input than `graph`'s own, or lack some of its modules."""
    dense, weights, terms = graph.macs, graph.weights, graph.terms
    if tracer is not None:
        dense, weights = tracer.macs, tracer.channels.weights
        terms = terms_in_units(tracer.channels, units_by_id(graph, tracer.channels))
    amounts, axes = {name: use.macs for name, use in weights.items()}, []
    if tracer is not None:  # a transposed conv that no longer enlarges runs on a kernel that it computes
        amounts |= {name: tracer.module_macs[layer_name(name)] for name in graph.weights.keys() - weights.keys()}
    for index, (macs, widths, weight) in enumerate(terms):
        amounts[name := f"#{index}"] = macs
        axes += [Axis(name, axis, units) for axis, units in enumerate(widths)]
        if weight is not None:
            amounts[weight] -= macs
    return TensorCost(graph, dense, amounts, axes)


class LinearCost:
    """A fixed amount, and the same cost for every unit of a group."""

    def __init__(self, fixed: float, per_unit: np.ndarray | None = None) -> None:
        self._fixed, self._per_unit = fixed, np.zeros(0) if per_unit is None else per_unit

    def total(self, kept: np.ndarray) -> float:
        return float(self._fixed + self._per_unit @ kept)

    def unit_costs(self, kept: np.ndarray, groups: np.ndarray, upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
        return self._per_unit[groups]


def channel_count(graph: Graph, counted: np.ndarray | bool = True) -> LinearCost:
    """The number of channels in the groups that can be pruned, or in those of them that are `counted`."""
    return LinearCost(0, np.array([group.channels_per_unit for group in graph.groups], dtype=np.float64) * counted)


def parameter_counts(model: nn.Module, outside: tuple[str, ...]) -> dict[str, int]:
    counts = {plain_name(name): math.prod(parameter.shape) for name, parameter in model.named_parameters()}
    return {name: count for name, count in counts.items() if not is_within(name, outside)}
