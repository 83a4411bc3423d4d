"""Rules for matrix products, with a weight or between activations, and for attention."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from prune_kit.graph.call import Call, channels_off, is_parameter, register_rule
from prune_kit.graph.channels import Ids, Labels
from prune_kit.graph.reasons import COMPUTES_WEIGHT, MIXES, REDUCES, SCALES_BY_WIDTH
from prune_kit.graph.sharing import share

Keys = Sequence[Hashable]  # a name for each axis, as in einsum


def _batch(count: int) -> list[Any]:
    """Keys for axes that broadcast, which line up from the right."""
    return list(range(-count, 0))


def _contract(call: Call, operands: list[tuple[Tensor, Keys]], result: Keys) -> Labels:
    sizes: dict[Hashable, int] = {}
    for tensor, keys in operands:
        sizes |= {key: size for key, size in zip(keys, tensor.shape) if sizes.get(key, 1) == 1}
    summed = sizes.keys() - set(result)
    activations = [tensor for tensor, _ in operands if not call.is_constant(tensor)]
    parameters = [(tensor, keys) for tensor, keys in operands if is_parameter(call, tensor)]
    if len(parameters) == len(operands) or any(len(set(keys)) < len(keys) for _, keys in operands):
        call.protect_unread(COMPUTES_WEIGHT if parameters else MIXES)
        return {}

    for tensor, keys in parameters:
        others = {key for other, own in operands if other is not tensor for key in own}
        roles = [(key in others, key in summed) for key in keys[:2]]
        if len(operands) == 2 and sorted(roles) == [(False, False), (True, True)]:
            call.declare_weight(tensor, transposed=keys[0] in summed)
        else:  # no layer, but it must still be zero wherever a channel is masked
            call.ledger.biases.add(call.ledger.stored[tensor].name)

    found: dict[Hashable, Ids | None] = {}
    broadcast: list[Hashable] = []
    for key, size in sizes.items():
        holders = [(tensor, keys.index(key)) for tensor, keys in operands if key in keys]
        holders = [(tensor, axis) for tensor, axis in holders if tensor.shape[axis] == size]
        found[key] = ids = call.couple(*(call.channels(tensor).get(axis) for tensor, axis in holders))
        if ids is None:
            continue
        if len(operands) > 2:  # the order of the products, and so their cost, would change with the widths
            call.protect(ids, MIXES)
        elif key in summed and len(holders) == 1:
            call.protect(ids, REDUCES)
        elif key in summed:
            call.ledger.consumed.append(ids)
        elif len(holders) == len(activations) == 2:
            call.ledger.heads.append(ids)
        elif len(activations) == 2 and summed and len(result) > 3 and key in result[1:-2]:
            call.ledger.heads.append(ids)
            broadcast.append(key)
    for key in broadcast:  # query heads, over which the keys or values are broadcast
        if (ids := found[key]) is not None:
            share(call, found[result[result.index(key) - 1]], ids)
    if len(operands) == 2 and summed:
        call.declare_macs(math.prod(sizes.values()), along=found.values())
    return {axis: ids for axis, key in enumerate(result) if (ids := found[key]) is not None}


def _matmul(call: Call, left: Tensor, right: Tensor) -> Labels:
    rows, columns = ["rows"] * (left.ndim > 1), ["columns"] * (right.ndim > 1)
    operands: list[tuple[Tensor, Keys]] = [
        (left, [*_batch(left.ndim - 2), *rows, "inner"]),
        (right, [*_batch(right.ndim - 2), "inner", *columns]),
    ]
    return _contract(call, operands, [*_batch(max(left.ndim, right.ndim) - 2), *rows, *columns])


@register_rule("matmul", "mm", "bmm", "mv")
def matmul(call: Call) -> None:
    right = call.argument(1, "other", call.kwargs.get("mat2", call.kwargs.get("vec")))
    call.emit(_matmul(call, call.argument(0, "input"), right))


@register_rule("addmm", "baddbmm")
def add_matmul(call: Call) -> None:
    prefix = "mat" if call.name == "addmm" else "batch"
    labels = _matmul(call, call.argument(1, f"{prefix}1"), call.argument(2, f"{prefix}2"))
    added, shape = call.argument(0, "input"), call.output.shape
    if added.shape == shape[-1:]:
        call.declare_bias(added, labels.get(len(shape) - 1))
    elif call.kwargs.get("beta") != 0:
        _broadcast_onto(call, labels, shape, added)
    call.emit(labels)


def _broadcast_onto(call: Call, labels: Labels, shape: Sequence[int], added: Tensor) -> None:
    own, offset = call.channels(added), len(shape) - added.ndim
    for axis, size in enumerate(added.shape):
        if size == shape[axis + offset]:
            call.couple(labels.get(axis + offset), own.get(axis))


@register_rule("einsum")
def einsum(call: Call) -> None:
    if not isinstance(equation := call.args[0], str):
        return
    terms, arrow, result = equation.replace(" ", "").partition("->")

    def keys(term: str, rank: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *_batch(rank - len(before + after) if dots else 0), *after]

    if not arrow:
        result = "..." + "".join(sorted(key for key in terms if key.isalpha() and terms.count(key) == 1))
    operands: list[tuple[Tensor, Keys]] = [
        (tensor, keys(term, tensor.ndim)) for tensor, term in zip(call.inputs, terms.split(","))
    ]
    call.emit(_contract(call, operands, keys(result, call.output.ndim)))


@register_rule("scaled_dot_product_attention")
def attention(call: Call) -> None:
    query, key, value = (call.argument(place, name) for place, name in enumerate(("query", "key", "value")))
    shape, rank = call.output.shape, call.output.ndim
    for tensor in (query, key, value):
        channels_off(call, tensor, [-2], MIXES)
    for tensor in (query, key):
        channels_off(call, tensor, [-1], SCALES_BY_WIDTH)
    labels: Labels = {}
    for axis in range(-rank, -2):
        size = shape[axis]
        holders = [
            (tensor.shape[axis], call.channels(tensor).get(tensor.ndim + axis))
            for tensor in (query, key, value)
            if tensor.ndim >= -axis
        ]
        if (ids := call.couple(*(own for count, own in holders if count == size))) is not None:
            labels[rank + axis] = ids
            call.ledger.heads.append(ids)
        for count, own in holders:
            if 1 < count < size:  # enable_gqa
                keys = call.fixed(count) if own is None else own
                grid = (call.fixed(size) if ids is None else ids).reshape(count, -1)
                share(call, keys, call.ledger.new(size // count), grid)
        if ids is not None and axis == -3 and any(count == 1 for count, _ in holders):
            share(call, labels.get(rank - 4), ids)
    if (mask := call.argument(3, "attn_mask")) is not None:
        _broadcast_onto(call, labels, (*shape[:-1], key.shape[-2]), mask)
    pairs = math.prod(shape[:-1]) * key.shape[-2]
    call.declare_macs(pairs * query.shape[-1], along=labels.values())
    if (ids := call.channels(value).get(value.ndim - 1)) is not None:
        labels[rank - 1] = ids
    call.declare_macs(pairs * value.shape[-1], along=labels.values())
    call.emit(labels)
