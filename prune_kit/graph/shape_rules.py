"""Rules for ops that move channels about: reshapes, permutations, joins, splits and indexing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from prune_kit.graph.call import Call, channels_off, register_rule, tie_blocks, tie_runs
from prune_kit.graph.channels import Ids
from prune_kit.graph.pointwise_rules import sizes_of

# Following a reshape costs one id for each element of the axes that it merges.
LONGEST_MERGED_AXIS = 2**22
SLICES = "takes them by position"


def _matching_runs(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    old, new = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (before, after))
    while old:
        sources, targets = [old.pop(0)], [new.pop(0)]
        while gap := math.prod(before[axis] for axis in sources) - math.prod(after[axis] for axis in targets):
            if gap < 0:
                sources.append(old.pop(0))
            else:
                targets.append(new.pop(0))
        yield sources, targets


def _inferred_axis(call: Call) -> int | None:
    """The output axis that was given as -1: the only one known to follow a width that changes."""
    if call.name == "unflatten":
        first, sizes = call.argument(1, "dim") % call.inputs[0].ndim, list(call.argument(2, "sizes"))
    else:
        first, sizes = 0, sizes_of(call)
    return first + sizes.index(-1) if -1 in sizes else None


def _split(call: Call, grid: Ids, targets: list[int]) -> dict[int, Ids]:
    varying = [axis for axis in range(grid.ndim) if (grid != grid.take([0], axis)).any()]
    if len(varying) == 1:
        carrier = varying[0]
    elif (inferred := _inferred_axis(call)) in targets:
        carrier = targets.index(inferred)
    else:
        call.protect(grid.ravel(), "splits them into parts of a fixed size")
        return {}
    return {targets[carrier]: tie_runs(call, np.moveaxis(grid, carrier, 0).ravel(), grid.shape[carrier])}


@register_rule("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def reshape(call: Call) -> None:
    source = call.inputs[0]
    before, after = source.shape, call.output.shape
    if source.numel() == 0 or source.dtype != call.output.dtype:
        return
    labels = call.channels(source)
    moved: dict[int, Ids] = {}
    for sources, targets in _matching_runs(before, after):
        labelled = [axis for axis in sources if axis in labels]
        if len(labelled) > 1 or math.prod(before[axis] for axis in sources) > LONGEST_MERGED_AXIS:
            channels_off(call, source, labelled, "merges them with other axes")
        elif labelled:
            spread = labels[labelled[0]].reshape([-1 if axis in labelled else 1 for axis in sources])
            grid = np.broadcast_to(spread, [before[axis] for axis in sources]).reshape([after[a] for a in targets])
            moved.update({targets[0]: grid} if len(targets) == 1 else _split(call, grid, targets))
    call.emit(moved)


@register_rule("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT")
def permute(call: Call) -> None:
    source = call.inputs[0]
    order = list(range(source.ndim))
    if source.ndim < 2:
        pass
    elif call.name == "permute":
        order = [axis % source.ndim for axis in sizes_of(call)]
    elif call.name in ("t", "T"):
        order.reverse()
    elif call.name in ("movedim", "moveaxis"):
        # An empty array whose sizes are its axis numbers shows where each axis goes.
        order = list(np.moveaxis(np.empty(order), call.argument(1, "source"), call.argument(2, "destination")).shape)
    else:
        first, second = sizes_of(call) or (-2, -1)
        order[first], order[second] = order[second], order[first]
    call.emit({order.index(axis): ids for axis, ids in call.channels(source).items()})


@register_rule("expand", "repeat")
def expand(call: Call) -> None:
    source, after = call.inputs[0], call.output.shape
    added = len(after) - source.ndim
    labels = call.channels(source).items()
    call.emit({axis + added: np.tile(ids, after[axis + added] // len(ids)) for axis, ids in labels})


@register_rule("cat", "concat", "concatenate", "stack")
def join(call: Call) -> None:
    rank = call.output.ndim
    joined = call.argument(1, "dim", call.kwargs.get("axis", 0)) % rank
    stacked = call.name == "stack"
    parts = [part for part in call.argument(0, "tensors") if part.ndim == rank - stacked]
    labels = [{axis + (stacked and axis >= joined): ids for axis, ids in call.channels(part).items()} for part in parts]
    result = {}
    for axis in sorted(set().union(*labels)):
        if axis == joined:
            pieces = [own[axis] if axis in own else call.fixed(part.shape[axis]) for part, own in zip(parts, labels)]
            result[axis] = np.concatenate(pieces)
        elif (ids := call.couple(*(own.get(axis) for own in labels))) is not None:
            result[axis] = ids
    call.emit(result)


@register_rule("chunk")
def chunk(call: Call) -> None:
    source, chunks = call.inputs[0], call.argument(1, "chunks")
    axis = call.argument(2, "dim", 0) % source.ndim
    labels = channels_off(call, source, [axis] if source.shape[axis] % chunks else [], "splits them unevenly")
    if axis in labels:
        labels[axis] = tie_blocks(call, labels[axis], chunks)
    call.emit(labels)


@register_rule("split", "split_with_sizes", "tensor_split")
def split(call: Call) -> None:
    call.emit(channels_off(call, call.inputs[0], [call.argument(2, "dim", 0)], "splits them at fixed positions"))


@register_rule("narrow", "index_select", "select", "unbind")
def take(call: Call) -> None:
    source = call.inputs[0]
    taken = call.argument(1, "dim", 0) % source.ndim
    drops_axis = call.name in ("select", "unbind")
    labels = channels_off(call, source, [taken], SLICES)
    call.emit({axis - (drops_axis and axis > taken): ids for axis, ids in labels.items()})


@register_rule("getitem")
def index(call: Call) -> None:
    source, key = call.args
    items = list(key) if isinstance(key, tuple) else [key]
    plain = [item is None or item is Ellipsis or type(item) in (int, slice) for item in items]
    if not all(plain) and not (len(items) == 1 and isinstance(key, Tensor) and key.ndim == 1):
        call.protect_unread(SLICES)
        return
    unnamed = source.ndim - sum(item is not None and item is not Ellipsis for item in items)
    at = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [slice(None)] * unnamed
    labels, moved, axis, target = call.channels(source), {}, 0, 0
    for item in items:
        if item is not None and axis in labels:
            if isinstance(item, slice) and item == slice(None):
                moved[target] = labels[axis]
            else:
                call.protect(labels[axis], SLICES)
        axis += item is not None
        target += not isinstance(item, int)
    call.emit(moved)


@register_rule("pixel_shuffle", "pixel_unshuffle")
def pixel_shuffle(call: Call) -> None:
    source = call.inputs[0]
    labels, axis = channels_off(call, source, [-2, -1], "mixes them"), source.ndim - 3
    if axis in labels:
        ids, width = labels[axis], call.output.shape[axis]
        labels[axis] = tie_runs(call, ids, width) if width < len(ids) else ids.repeat(width // len(ids))
    call.emit(labels)
