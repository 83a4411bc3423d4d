"""Sorts traced channels into groups.

A *unit* is a set of channels that can only go together. A *group* is the units that run through the same tensors,
so that any of them saves as much as any other.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from prune_kit.graph.channels import Channels, Ids, WeightUse
from prune_kit.model.naming import layer_name

FIXED = -1
UNREAD = "no traced layer reads them, so code that was not traced may"


@dataclass(frozen=True)
class Group:
    name: str
    layers: tuple[str, ...]
    units: range
    channels_per_unit: int

    @property
    def width(self) -> int:
        return len(self.units) * self.channels_per_unit


@dataclass(frozen=True)
class Protected:
    name: str
    layers: tuple[str, ...]
    width: int
    reason: str


@dataclass(frozen=True)
class Axis:
    """One axis of a parameter or buffer, with the unit at each of its positions, or FIXED."""

    tensor: str
    axis: int
    units: Ids


@dataclass(frozen=True)
class Graph:
    groups: list[Group]
    protected: list[Protected]
    axes: list[Axis]
    shapes: dict[str, tuple[int, ...]]
    weights: dict[str, WeightUse]
    biases: set[str]
    norm_scales: set[str]

    @cached_property
    def sizes(self) -> np.ndarray:
        """Units in each group."""
        return np.array([len(group.units) for group in self.groups], dtype=np.int64)

    @cached_property
    def group_of_unit(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.groups)), self.sizes)

    @cached_property
    def units_on(self) -> dict[tuple[str, int], Ids]:
        return {(axis.tensor, axis.axis): axis.units for axis in self.axes}

    def positions_per_unit(self, axis: Axis) -> dict[int, int]:
        """For each group on `axis`, how many positions one of its units takes."""
        groups, counts = np.unique(self.group_of_unit[axis.units[axis.units != FIXED]], return_counts=True)
        return dict(zip(groups.tolist(), (counts // self.sizes[groups]).tolist()))


def build_graph(channels: Channels) -> Graph:
    root = channels.roots()
    owned = [(name, axis, root[ids]) for name, labels in channels.owned.items() for axis, ids in labels.items()]

    # Units with the same sum of random keys sit on the same axes equally often.
    signature = np.zeros(channels.count, dtype=np.int64)
    keys = np.random.default_rng(0).integers(2**62, size=len(owned))
    for key, (_, _, ids) in zip(keys, owned):
        np.add.at(signature, ids, key)
    reasons = [UNREAD, *dict.fromkeys(reason for _, reason in channels.protections)]
    number = {reason: index for index, reason in enumerate(reasons)}
    reason_of = np.full(channels.count, number[UNREAD])
    for name, axis, ids in owned:
        if (use := channels.weights.get(name)) and axis != use.output_axis:
            reason_of[ids] = FIXED
    for ids, reason in reversed(channels.protections):
        reason_of[root[ids]] = number[reason]

    # Only what a layer produces can be pruned. Dicts keep the order in which the layers ran.
    found: dict[tuple[int, int], tuple[Ids, list[str], list[int]]] = {}
    for name, use in channels.weights.items():
        if use.output_axis not in channels.owned[name]:
            continue
        produced = root[channels.owned[name][use.output_axis]]
        for kind in dict.fromkeys(zip(signature[produced].tolist(), reason_of[produced].tolist())):
            positions = produced[(signature[produced] == kind[0]) & (reason_of[produced] == kind[1])]
            units, layers, widths = found.setdefault(kind, (np.unique(positions), [], []))
            layers.append(layer_name(name))
            widths.append(len(positions))

    groups: list[Group] = []
    protected: list[Protected] = []
    unit_of = np.full(channels.count, FIXED)
    times_named: dict[str, int] = {}
    for (_, why), (units, layers, widths) in found.items():
        times_named[layers[0]] = times = times_named.get(layers[0], 0) + 1
        name = layers[0] if times == 1 else f"{layers[0]}#{times}"
        if why != FIXED or len(units) == 1:
            reason = "they can only be removed all together" if why == FIXED else reasons[why]
            protected.append(Protected(name, tuple(layers), min(widths), reason))
            continue
        first = groups[-1].units.stop if groups else 0
        groups.append(Group(name, tuple(layers), range(first, first + len(units)), min(widths) // len(units)))
        unit_of[units] = groups[-1].units
    axes = [Axis(name, axis, unit_of[ids]) for name, axis, ids in owned if (unit_of[ids] != FIXED).any()]
    return Graph(groups, protected, axes, channels.shapes, channels.weights, channels.biases, channels.norm_scales)


def ids_of(channels: Channels, graph: Graph, group: Group) -> Ids:
    """The ids to protect so that a graph built anew leaves `group` whole."""
    axis = next(axis for axis in graph.axes if group.units.start in axis.units)
    inside = (axis.units >= group.units.start) & (axis.units < group.units.stop)
    return channels.owned[axis.tensor][axis.axis][inside]
