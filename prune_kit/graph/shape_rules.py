"""Rules for ops that move channels about: reshapes, permutations, copies and joins."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from prune_kit.graph.call import Call, channels_off, defer_product, register_rule, stands_for, tie_blocks, tie_runs
from prune_kit.graph.channels import Ids, Labels
from prune_kit.graph.pointwise_rules import free_sides, sizes_of
from prune_kit.graph.reasons import FIXED_PARTS, MERGES, MIXES
from prune_kit.graph.sharing import copied, may_copy_heads, share

# Following a reshape costs one id for each element of the axes that it merges.
LONGEST_MERGED_AXIS = 2**22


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


def _given_sizes(call: Call) -> dict[int, Any]:
    """The sizes that the code wrote out, by axis of the output."""
    if call.name == "unflatten":
        return dict(enumerate(call.argument(2, "sizes"), call.argument(1, "dim") % call.inputs[0].ndim))
    return dict(enumerate(sizes_of(call))) if call.name in ("view", "reshape") else {}


def _merge(call: Call, labels: Labels, sources: list[int]) -> Ids:
    """Ids for the labelled axes among `sources` taken together, ready to broadcast over all of those."""
    factors = [labels[axis] for axis in sources if axis in labels]
    shape = [len(labels[axis]) if axis in labels else 1 for axis in sources]
    if len(factors) == 1:
        return factors[0].reshape(shape)
    whole = call.ledger.new(math.prod(shape))
    defer_product(call, whole.reshape([len(ids) for ids in factors]), factors, None, MERGES)
    return whole.reshape(shape)


def _split(call: Call, grid: Ids, targets: list[int], sizes: dict[int, Any]) -> Labels:
    varies = [len(targets) == 1 or (grid != grid.take([0], axis)).any() for axis in range(grid.ndim)]
    grid = grid[tuple(slice(None) if differs else 0 for differs in varies)]
    targets = list(compress(targets, varies))
    if len(targets) < 2:
        call.protect(None if targets else grid.ravel(), FIXED_PARTS)
        return dict.fromkeys(targets, grid)
    factors = [call.ledger.new(size) for size in grid.shape]
    inferred = next((place for place, axis in enumerate(targets) if sizes.get(axis) == -1), None)
    defer_product(call, grid, factors, inferred, FIXED_PARTS)
    call.ledger.factors += [(call.module, ids) for ids in factors]
    return dict(zip(targets, factors))


@register_rule("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
def reshape(call: Call) -> None:
    source = call.inputs[0]
    before, after = source.shape, call.output.shape
    if source.numel() == 0 or source.dtype != call.output.dtype:
        return
    labels, sizes = call.channels(source), _given_sizes(call)
    moved: Labels = {}
    for sources, targets in _matching_runs(before, after):
        labelled = [axis for axis in sources if axis in labels]
        if math.prod(before[axis] for axis in sources) > LONGEST_MERGED_AXIS:
            channels_off(call, source, labelled, MERGES)
        elif labelled:
            grid = np.broadcast_to(_merge(call, labels, sources), [before[axis] for axis in sources])
            moved |= _split(call, grid.reshape([after[axis] for axis in targets]), targets, sizes)
    for axis, size in sizes.items():
        call.declare_size(size, moved.get(axis))
    if call.name.endswith("_as"):
        other = call.channels(call.inputs[1])
        for axis in moved.keys() | other.keys():
            call.couple(moved.get(axis), other.get(axis))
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
    if source.ndim == 2:
        stands_for(call, source, flips=order == [1, 0])


@register_rule("expand", "repeat")
def expand(call: Call) -> None:
    source, after = call.inputs[0], call.output.shape
    added = len(after) - source.ndim
    labels = {
        axis + added: np.tile(ids, after[axis + added] // len(ids)) for axis, ids in call.channels(source).items()
    }
    sizes = dict(enumerate(sizes_of(call)))
    copies = {axis: size for axis, size in sizes.items() if axis < added or source.shape[axis - added] == 1}
    if call.name == "expand":
        for axis in sizes.keys() - copies.keys():
            call.declare_size(sizes[axis], labels.get(axis))
    stated = free_sides(call, copies)
    before = (1,) * added + tuple(source.shape)
    grown = [axis for axis, size in enumerate(after) if size > before[axis]]
    if len(grown) == 1 and may_copy_heads(call, source, axis := grown[0]):
        if before[axis] > 1:
            own = call.channels(source).get(axis - added)
            labels[axis] = copied(call, own, sizes[axis], before[axis], interleaved=False)
        else:
            # A plain number may come from the queries' shape. The trial shrink shows whether it does.
            labels[axis] = stated[axis] if axis in stated else call.ledger.new(after[axis])
            share(call, labels.get(axis - 1), labels[axis], stated=axis in stated)
    call.emit(labels | stated)


@register_rule("repeat_interleave")
def repeat_interleave(call: Call) -> None:
    source, repeats, axis = call.inputs[0], call.argument(1, "repeats"), call.argument(2, "dim")
    if isinstance(repeats, int) and axis is not None:
        labels, axis = call.channels(source), axis % source.ndim
        if repeats > 1 and may_copy_heads(call, source, axis):
            labels[axis] = copied(call, labels.get(axis), repeats, source.shape[axis], interleaved=True)
        elif axis in labels:
            labels[axis] = labels[axis].repeat(repeats)
        call.emit(labels)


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
        call.ledger.chunks.append((call.module, labels[axis]))
    call.emit(labels)
    stands_for(call, source)


@register_rule("pixel_shuffle", "pixel_unshuffle")
def pixel_shuffle(call: Call) -> None:
    source = call.inputs[0]
    labels, axis = channels_off(call, source, [-2, -1], MIXES), source.ndim - 3
    if axis in labels:
        ids, width = labels[axis], call.output.shape[axis]
        labels[axis] = tie_runs(call, ids, width) if width < len(ids) else ids.repeat(width // len(ids))
    call.emit(labels)
