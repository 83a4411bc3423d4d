"""Sorts traced channels into groups.

A *unit* is a set of channels that can only go together. A *group* is the units that run through the same tensors,
so that any of them saves as much as any other.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from prune_kit.graph.attributes import Attribute, following_attributes
from prune_kit.graph.channels import FIXED, Channels, Ids, Term, WeightUse
from prune_kit.graph.reasons import ALL_TOGETHER, FIXED_WIDTH, UNREAD
from prune_kit.model.layers import Layer, Magnitude
from prune_kit.model.naming import layer_name


@dataclass(frozen=True)
class Group:
    name: str
    layers: tuple[str, ...]
    units: range
    channels_per_unit: int
    dimension: str = "channels"  # or "heads"

    @property
    def width(self) -> int:
        return len(self.units) * self.channels_per_unit


@dataclass(frozen=True)
class Protected:
    name: str
    layers: tuple[str, ...]
    width: int
    reason: str
    macs: int = 0  # of the layers that make or read them


@dataclass(frozen=True)
class Axis:
    """One axis of a parameter or buffer, with the unit at each of its positions, or FIXED."""

    tensor: str
    axis: int
    units: Ids


@dataclass(frozen=True)
class Tie:
    """Groups, by their index, that must all keep the fraction `level / whole`, for one of the falling `levels`."""

    groups: tuple[int, ...]
    whole: int
    levels: tuple[int, ...]


@dataclass(frozen=True)
class Graph:
    groups: list[Group]
    protected: list[Protected]
    axes: list[Axis]
    shapes: dict[str, tuple[int, ...]]
    weights: dict[str, WeightUse]
    biases: set[str]
    norm_scales: set[str]
    magnitudes: dict[str, Magnitude] = field(default_factory=dict)
    attributes: list[Attribute] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)  # with units in the place of ids
    macs: int = 0
    ties: list[Tie] = field(default_factory=list)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Units in each group."""
        return np.array([len(group.units) for group in self.groups], dtype=np.int64)

    @cached_property
    def starts(self) -> np.ndarray:
        """The first unit of each group."""
        return self.sizes.cumsum() - self.sizes

    def count_by_group(self, flags: np.ndarray) -> np.ndarray:
        return np.add.reduceat(flags, self.starts, dtype=np.int64)

    @cached_property
    def group_of_unit(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.groups)), self.sizes)

    @cached_property
    def units_on(self) -> dict[tuple[str, int], Ids]:
        return {(axis.tensor, axis.axis): axis.units for axis in self.axes}

    def layer(self, weight: str) -> Layer:
        use = self.weights[weight]
        return Layer(weight, self.shapes[weight], use.groups, use.transposed, self.magnitudes.get(weight))

    def positions_per_unit(self, axis: Axis) -> dict[int, int]:
        """For each group on `axis`, how many positions one of its units takes."""
        groups, counts = np.unique(self.group_of_unit[axis.units[axis.units != FIXED]], return_counts=True)
        return dict(zip(groups.tolist(), (counts // self.sizes[groups]).tolist()))


def restricted(graph: Graph, ties: list[Tie], reasons: Mapping[int, str]) -> Graph:
    """The graph with these ties, in which the groups that have one of `reasons` stay whole."""
    groups: list[Group] = []
    unit_of, index_of, protected = np.full(graph.sizes.sum() + 1, FIXED), {}, []
    macs = np.zeros(len(graph.groups))
    for axis in graph.axes:
        for index, positions in graph.positions_per_unit(axis).items() if axis.tensor in graph.weights else ():
            macs[index] += graph.weights[axis.tensor].macs * positions * graph.sizes[index] / len(axis.units)
    for index, group in enumerate(graph.groups):
        if index in reasons:
            protected.append(Protected(group.name, group.layers, group.width, reasons[index], round(macs[index])))
            continue
        index_of[index], first = len(groups), groups[-1].units.stop if groups else 0
        groups.append(replace(group, units=range(first, first + len(group.units))))
        unit_of[group.units] = groups[-1].units
    axes = [replace(axis, units=unit_of[axis.units]) for axis in graph.axes]
    attributes = [replace(attribute, units=unit_of[attribute.units]) for attribute in graph.attributes]
    return replace(
        graph,
        groups=groups,
        protected=graph.protected + protected,
        axes=[axis for axis in axes if (axis.units != FIXED).any()],
        attributes=[attribute for attribute in attributes if (attribute.units != FIXED).any()],
        terms=[term._replace(widths=[unit_of[units] for units in term.widths]) for term in graph.terms],
        ties=[replace(tie, groups=tuple(index_of[index] for index in tie.groups)) for tie in ties],
    )


def _signatures(channels: Channels, root: Ids) -> np.ndarray:
    """A hash for each unit, which is equal for units that occur on the same axes equally often."""
    axes = [ids for labels in channels.owned.values() for ids in labels.values()]
    axes += [*channels.sizes.values(), *(ids for _, ids in channels.multiples)]
    axes += [ids for term in channels.terms for ids in term.widths]
    signature = np.zeros(channels.count, dtype=np.int64)
    for key, ids in zip(np.random.default_rng(0).integers(2**62, size=len(axes)), axes):
        np.add.at(signature, root[ids], key)
    return signature


def _reasons(channels: Channels, root: Ids, is_head: np.ndarray) -> tuple[list[str], Ids]:
    """The reasons for protection, and for each root id an index into them, or FIXED if it can be removed."""
    protections = channels.protections + [(ids[~is_head[ids]], reason) for ids, reason in channels.unless_heads]
    # A fixed width is often caused by some other op, whose own reason is more useful.
    protections.sort(key=lambda protection: protection[1].endswith(FIXED_WIDTH))
    number = {reason: index for index, reason in enumerate(dict.fromkeys([UNREAD, *(why for _, why in protections)]))}
    reason_of = np.full(channels.count, number[UNREAD])
    for name, use in channels.weights.items():
        for axis, ids in channels.owned[name].items():
            if axis != use.output_axis:
                reason_of[root[ids]] = FIXED
    for ids in channels.consumed:
        reason_of[root[ids]] = FIXED
    for ids, reason in reversed(protections):
        reason_of[root[ids]] = number[reason]
    return list(number), reason_of


def build_graph(channels: Channels) -> Graph:
    root = channels.roots()
    is_head = np.isin(root, root[np.concatenate([root[:0], *channels.heads])])
    signature, (reasons, reason_of) = _signatures(channels, root), _reasons(channels, root, is_head)
    macs, narrowest = np.zeros(channels.count), np.full(channels.count, channels.count)
    for name, use in channels.weights.items():
        for ids in channels.owned[name].values():
            units, counts = np.unique(root[ids], return_counts=True)
            macs[units] += use.macs * counts / len(ids)
            narrowest[units] = np.minimum(narrowest[units], counts)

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
            widths.append(len(positions) // use.gates)

    groups: list[Group] = []
    protected: list[Protected] = []
    unit_of = np.full(channels.count, FIXED)
    times_named: dict[str, int] = {}
    for (_, why), (units, layers, widths) in found.items():
        times_named[layers[0]] = times = times_named.get(layers[0], 0) + 1
        name = layers[0] if times == 1 else f"{layers[0]}#{times}"
        if why != FIXED or len(units) == 1:
            reason = ALL_TOGETHER if why == FIXED else reasons[why]
            protected.append(Protected(name, tuple(layers), min(widths), reason, round(macs[units].sum())))
            continue
        first = groups[-1].units.stop if groups else 0
        # A head counts as its fraction of the attention's result, not as its q, k and v.
        heads = is_head[units].all() and narrowest[units[0]] > 1
        per_unit, dimension = (int(narrowest[units[0]]), "heads") if heads else (min(widths) // len(units), "channels")
        groups.append(Group(name, tuple(layers), range(first, first + len(units)), per_unit, dimension))
        unit_of[units] = groups[-1].units
    unit_of = unit_of[root]
    axes = [Axis(name, axis, unit_of[ids]) for name, labels in channels.owned.items() for axis, ids in labels.items()]
    return Graph(
        groups,
        protected,
        [axis for axis in axes if (axis.units != FIXED).any()],
        channels.shapes,
        channels.weights,
        channels.biases,
        channels.norm_scales,
        channels.magnitudes,
        following_attributes(channels, unit_of, is_head),
        terms_in_units(channels, unit_of),
        channels.macs,
    )


def units_by_id(graph: Graph, channels: Channels) -> Ids:
    """The unit of `graph`, or FIXED, for each id of any trace of the same model."""
    root, unit_of = channels.roots(), np.full(channels.count, FIXED)
    for (name, axis), units in graph.units_on.items():
        if len(ids := channels.owned.get(name, {}).get(axis, root[:0])) == len(units):
            unit_of[root[ids]] = units
    return unit_of[root]


def terms_in_units(channels: Channels, unit_of: Ids) -> list[Term]:
    return [term._replace(widths=[unit_of[ids] for ids in term.widths]) for term in channels.terms]


def ids_of(channels: Channels, graph: Graph, group: Group) -> Ids:
    """The ids to protect so that a graph built anew leaves `group` whole."""
    axis = next(axis for axis in graph.axes if group.units.start in axis.units)
    inside = (axis.units >= group.units.start) & (axis.units < group.units.stop)
    return channels.owned[axis.tensor][axis.axis][inside]


def query_head_groups(channels: Channels, graph: Graph) -> dict[str, Group]:
    """By module, the groups that are the query heads of shared key-value heads."""
    if not channels.copies:
        return {}
    unit_of = units_by_id(graph, channels)
    units = {module: unit_of[ids].max() for module, ids in channels.copies}
    return {module: graph.groups[graph.group_of_unit[unit]] for module, unit in units.items() if unit != FIXED}
