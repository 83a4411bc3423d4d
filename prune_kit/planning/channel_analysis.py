"""Works out, before any weight changes, which channels of a model can go."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import nn

from prune_kit.compat.pytorch import Conv, own_buffers
from prune_kit.graph.groups import Graph, Group, Protected, build_graph, ids_of, query_head_groups
from prune_kit.graph.reasons import COMPUTED, DEPENDS, MAY_READ, NEVER_RUNS, NO_RULE
from prune_kit.graph.tracer import Tracer, trace
from prune_kit.model.example import Example, training_calls
from prune_kit.model.layers import stored_weight
from prune_kit.model.naming import is_within
from prune_kit.surgery.rehearsal import rehearse


@dataclass(frozen=True)
class ChannelAnalysis:
    graph: Graph
    macs: int
    protected: list[Protected]
    training: list[Example]  # the calls that run in training mode
    query_heads: dict[str, Group]  # by the module in which they share key-value heads


def analyse(
    model: nn.Module, example: Example, ignored: Collection[str], fixed_copies: Mapping[str, str] | None = None
) -> ChannelAnalysis:
    """`fixed_copies` names the modules whose key-value heads keep their number of query heads, with the reason."""
    tracer = trace(model, example)
    channels = tracer.channels
    channels.fixed_copies |= fixed_copies or {}
    training, failure = _trace_training(tracer, example)
    channels.settle()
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
    weights = {name: _weight_name(tracer, module) for name, module in layers.items()}
    unreached = {
        name: module
        for name, module in layers.items()
        if weights[name] is not None and weights[name] not in channels.owned
    }
    _protect_possible_inputs(tracer, unreached, failure)
    graph = build_graph(channels)
    faults = rehearse(model, graph, tracer, example, training)
    culprits = {group: f"{DEPENDS}: when narrower, {fault}" for group, fault in faults.items()}
    pinned = {name: culprits[group] for name, group in query_head_groups(channels, graph).items() if group in culprits}
    if pinned:  # whole key-value heads may still be able to go
        return analyse(model, example, ignored, channels.fixed_copies | pinned)
    for group, reason in culprits.items():
        channels.protect(ids_of(channels, graph, group), reason)
    if culprits:
        graph = build_graph(channels)

    whole = [
        Protected(name, (name,), _widths(layers[name])[1], _why_no_layer(tracer, weight), tracer.module_macs[name])
        for name, weight in weights.items()
        if weight not in channels.weights
    ]
    return ChannelAnalysis(graph, tracer.macs, graph.protected + whole, training, query_head_groups(channels, graph))


def _why_no_layer(tracer: Tracer, weight: str | None) -> str:
    """Names the op that took the weight, if that is one with no rule, such as fake quantisation."""
    if weight is None:
        return COMPUTED
    if (labels := tracer.channels.owned.get(weight)) is None:
        return NEVER_RUNS
    own = set(map(id, labels.values()))
    unknown = (reason for ids, reason in tracer.channels.protections if id(ids) in own and reason.endswith(NO_RULE))
    return next(unknown, COMPUTED)


def _weight_name(tracer: Tracer, layer: nn.Module) -> str | None:
    weight = stored_weight(layer)
    weight = own_buffers(layer).get("weight") if weight is None else weight
    return None if weight is None else tracer.channels.names.get(weight)


def _widths(layer: Conv | nn.Linear) -> tuple[int, int]:
    return (
        (layer.in_features, layer.out_features)
        if isinstance(layer, nn.Linear)
        else (layer.in_channels, layer.out_channels)
    )


def _trace_training(tracer: Tracer, example: Example) -> tuple[list[Example], str | None]:
    """Add the paths that only training takes. Returns the calls that ran, and why none did."""
    reached = set(tracer.channels.owned)
    ran, failure = training_calls(example, tracer.model, lambda call, _: tracer.run(call.run, count_macs=False))
    if ran:
        return ran, None
    for name in sorted(tracer.channels.owned.keys() - reached):
        for ids in tracer.channels.owned[name].values():
            tracer.channels.protect(
                ids, f"{name} is used in training, which could not be traced to its end ({failure})"
            )
    return ran, failure


def _protect_possible_inputs(tracer: Tracer, unreached: dict[str, Conv | nn.Linear], failure: str | None) -> None:
    """A layer that never ran may join later, and any result that is as wide as its input might feed it."""
    why = f"may read them in training, which could not be traced ({failure})" if failure else MAY_READ
    readers = {_widths(layer)[0]: name for name, layer in unreached.items()}
    for name, module in tracer.model.named_modules():
        if isinstance(module, nn.RNNBase | nn.RNNCellBase) and not is_within(name, tracer.outside):
            ran = any(tracer.channels.names[weight] in tracer.channels.owned for weight in module.parameters())
            readers |= {} if ran else {module.input_size: name}
    for ids in tracer.channels.results:
        if reader := readers.get(len(ids)):
            tracer.channels.protect(ids, f"{reader} {why}")
