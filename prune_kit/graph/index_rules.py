"""Rules for ops that take channels by position. A position that is held in an attribute moves with the channels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from prune_kit.graph.call import Call, channels_off, register_rule, tie_blocks
from prune_kit.graph.channels import Ids, Labels
from prune_kit.graph.reasons import FIXED_SPLIT, SLICES


@register_rule("split", "split_with_sizes")
def split(call: Call) -> None:
    source, sizes = call.inputs[0], call.argument(1, "split_size_or_sections", call.kwargs.get("split_size"))
    sizes = call.kwargs.get("split_sizes", sizes)
    axis, labels = call.argument(2, "dim", 0) % source.ndim, call.channels(source)
    ids, start = labels.pop(axis, None), 0
    if isinstance(sizes, int):
        sizes = [sizes] * len(call.output)
    for size, part in zip(sizes, call.output):
        own = None if ids is None else ids[start : start + size]
        start += size
        if (own is None or len(own) == size) and call.declare_size(size, own) and own is not None:
            call.emit(labels | {axis: own}, part)
        else:
            call.protect(own, FIXED_SPLIT)
            call.emit(labels, part)
    if ids is not None and len(set(map(id, sizes))) == 1 and len(ids) % sizes[0] == 0:  # one size: the parts stay equal
        tie_blocks(call, ids, len(sizes))


@register_rule("tensor_split")
def tensor_split(call: Call) -> None:
    call.emit(channels_off(call, call.inputs[0], [call.argument(2, "dim", 0)], FIXED_SPLIT))


@register_rule("index_select", "select", "unbind")
def take(call: Call) -> None:
    source = call.inputs[0]
    taken = call.argument(1, "dim", 0) % source.ndim
    drops_axis = call.name != "index_select"
    labels = channels_off(call, source, [taken], SLICES)
    call.emit({axis - (drops_axis and axis > taken): ids for axis, ids in labels.items()})


@register_rule("narrow")
def narrow(call: Call) -> None:
    source, start, length = call.inputs[0], call.argument(2, "start"), call.argument(3, "length")
    axis, labels = call.argument(1, "dim") % source.ndim, call.channels(source)
    if (ids := labels.pop(axis, None)) is not None:
        own = ids[int(start) :][: int(length)]
        if _bound_follows(call, ids, start) and call.declare_size(length, own):
            labels[axis] = own
        else:
            call.protect(ids, SLICES)
    call.emit(labels)


def _bound_follows(call: Call, ids: Ids, bound: Any) -> bool:
    if bound is None or (isinstance(bound, int) and (bound == 0 or abs(bound) > len(ids))):
        return True
    if not isinstance(bound, int):
        return False
    follows = call.declare_size(bound, ids[:bound] if bound > 0 else ids[bound:])
    return follows or _protect_tail(call, ids, bound)


def _protect_tail(call: Call, ids: Ids, position: Any) -> bool:
    """Protect the channels after a negative position, which then stays valid. Returns whether it is negative.

    This serves a fused projection whose key and value are sliced from the end.
    """
    if counts_back := isinstance(position, int) and position < 0:
        call.protect(ids[position:], SLICES)
    return counts_back


def _sliced(call: Call, ids: Ids, item: slice) -> Ids | None:
    if item.step not in (None, 1) or not _bound_follows(call, ids, item.start):
        return None
    # A stop at the very end keeps everything, however narrow the axis gets.
    follows = _bound_follows(call, ids, item.stop) or (isinstance(item.stop, int) and item.stop == len(ids))
    return ids[item] if follows else None


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.ndim
    return item is not None and item is not Ellipsis


@register_rule("getitem")
def index(call: Call) -> None:
    source, key = call.args
    items = list(key) if isinstance(key, tuple) else [key]
    lookups = [item for item in items if not (item is None or item is Ellipsis or isinstance(item, int | slice))]
    if len(lookups) > 1 or not all(isinstance(item, Tensor) for item in lookups) or bool in map(type, items):
        call.protect_unread(SLICES)
        return
    at = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [slice(None)] * (source.ndim - sum(map(_axes_taken, items)))
    looked_up = call.output.ndim - sum(item is None or isinstance(item, slice) for item in items)
    labels, axis, target = call.channels(source), 0, 0
    moved: Labels = {}
    for item in items:
        for ids in (labels[own] for own in range(axis, axis + _axes_taken(item)) if own in labels):
            if isinstance(item, slice) and (taken := _sliced(call, ids, item)) is not None:
                moved[target] = taken
            elif not _protect_tail(call, ids, item):
                call.protect(ids, SLICES)
        axis += _axes_taken(item)
        target += looked_up if isinstance(item, Tensor) else not isinstance(item, int)
    call.emit(moved)


@register_rule("setitem")
def fill_rows(call: Call) -> None:
    """The rule for `result[rows] = values`, as in multi-level ROI pooling. The trial shrink checks `result`'s width."""
    target, key, values = call.args
    is_rows = isinstance(key, Tensor) and key.ndim == 1 and isinstance(values, Tensor)
    if not is_rows or values.shape[1:] != target.shape[1:] or target in call.ledger.stored:
        return
    own, incoming = (channels_off(call, tensor, [0], SLICES) for tensor in (target, values))
    if call.is_constant(target):
        own = incoming | own
    for axis in own.keys() | incoming.keys():
        call.couple(own.get(axis), incoming.get(axis))
    call.ledger.constants.pop(target, None)
    call.emit(own, target)
