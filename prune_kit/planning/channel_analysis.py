"""Works out, before any weight changes, which channels of a model can go."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from torch import nn

from prune_kit.compat.pytorch import Conv
from prune_kit.graph.groups import Graph, Group, Protected, build_graph, ids_of
from prune_kit.graph.tracer import Tracer, trace
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.modes import enter_training
from prune_kit.model.naming import is_within
from prune_kit.surgery.equivalence import shrink_fault

COMPUTED = "its weight is computed (weight norm, a parametrization or an earlier pruning mask)"


@dataclass(frozen=True)
class ChannelAnalysis:
    graph: Graph
    macs: int
    protected: list[Protected]
    training: list[Example]  # the calls that run in training mode


def analyse(model: nn.Module, example: Example, ignored: Collection[str]) -> ChannelAnalysis:
    tracer = trace(model, example)
    channels = tracer.channels
    training, failure = _trace_training(tracer, example)
    for name, labels in channels.owned.items():
        outside = is_within(name, example.outside)
        use = channels.weights.get(name)
        for axis, ids in labels.items():
            if outside or (name in ignored and (use is None or axis == use.output_axis)):
                channels.protect(ids, "they belong to no trained layer" if outside else "they match `ignore`")

    layers = {
        name: module
        for name, module in tracer.model.named_modules()
        if isinstance(module, Conv | nn.Linear) and not is_within(name, example.outside)
    }
    unreached = {
        name: module
        for name, module in layers.items()
        if module.weight in channels.names and channels.names[module.weight] not in channels.owned
    }
    if failure:
        _protect_possible_inputs(tracer, unreached, failure)
    graph = build_graph(channels)
    culprits = _rehearse(model, graph, example, training)
    for group, fault in culprits.items():
        channels.protect(ids_of(channels, graph, group), f"the model depends on this width: when narrower, {fault}")
    if culprits:
        graph = build_graph(channels)

    notes = {
        name: "the example input never runs it" if name in unreached else "it is used by an op that no rule covers"
        for name, module in layers.items()
        if channels.names.get(module.weight) not in channels.weights
    }
    notes |= {name: COMPUTED for name in notes if layers[name].weight not in channels.names}
    whole = [Protected(name, (name,), _widths(layers[name])[1], reason) for name, reason in notes.items()]
    return ChannelAnalysis(graph, tracer.macs, graph.protected + whole, training)


def _widths(layer: Conv | nn.Linear) -> tuple[int, int]:
    return (
        (layer.in_features, layer.out_features)
        if isinstance(layer, nn.Linear)
        else (layer.in_channels, layer.out_channels)
    )


def _trace_training(tracer: Tracer, example: Example) -> tuple[list[Example], str | None]:
    """Add the paths that only training takes. Returns the calls that ran, and why none did."""
    enter_training(tracer.model)
    reached = set(tracer.channels.owned)
    ran, failure = [], None
    for call in filter(None, (example, example.training)):
        try:
            tracer.run(call.run, count_macs=False)
            ran.append(call)
        except Exception as error:  # a detector, for one, wants targets in training mode
            failure = first_line(error)
    if ran:
        return ran, None
    for name in sorted(tracer.channels.owned.keys() - reached):
        for ids in tracer.channels.owned[name].values():
            tracer.channels.protect(
                ids, f"{name} is used in training, which could not be traced to its end ({failure})"
            )
    return ran, failure


def _protect_possible_inputs(tracer: Tracer, unreached: dict[str, Conv | nn.Linear], failure: str) -> None:
    """With no trace of training, any result that is as wide as an unreached layer's input might feed it."""
    readers = {_widths(layer)[0]: name for name, layer in unreached.items()}
    for ids in tracer.channels.results:
        if reader := readers.get(len(ids)):
            tracer.channels.protect(ids, f"{reader} may read them in training, which could not be traced ({failure})")


def _rehearse(model: nn.Module, graph: Graph, example: Example, training: list[Example]) -> dict[Group, str]:
    """Narrow all groups for a trial, and bisect to find those that the model's code cannot do without."""
    # A different share for each group, so that code which needs two widths to be equal fails too.
    random = np.random.default_rng(0)
    dropped = {
        group: random.choice(group.units, max(1, int(len(group.units) * random.uniform(0.3, 0.6))), replace=False)
        for group in graph.groups
    }
    keep = np.ones(graph.sizes.sum(), dtype=bool)
    culprits: dict[Group, str] = {}
    pending = [graph.groups] if graph.groups else []
    while pending:
        groups = pending.pop()
        trial = keep.copy()
        trial[np.concatenate([dropped[group] for group in groups])] = False
        if (fault := shrink_fault(model, graph, trial, example, training)) is None:
            keep = trial
        elif len(groups) == 1:
            culprits[groups[0]] = fault
        else:
            pending += [groups[len(groups) // 2 :], groups[: len(groups) // 2]]
    return culprits
