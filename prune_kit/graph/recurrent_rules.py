"""Rules for LSTM, GRU and plain RNN layers and cells. A module has one hidden size, so all its layers share a width."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from prune_kit.graph.call import Call, channels_off, register_rule, tie_blocks
from prune_kit.graph.channels import Ids
from prune_kit.graph.reasons import COMPUTES_WEIGHT, MIXES
from prune_kit.model.nested import tensors_in

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _features(call: Call, tensor: Tensor) -> Ids | None:
    return channels_off(call, tensor, range(tensor.ndim - 1), MIXES).get(tensor.ndim - 1)


def _matrix(call: Call, weight: Tensor, incoming: Ids | None, gates: int, steps: int) -> Ids | None:
    """Returns the channels of one gate."""
    call.declare_weight(weight)
    assert call.weight is not None
    call.ledger.weights[call.weight].gates = gates
    call.declare_macs(steps * weight.numel())
    own = call.channels(weight)
    call.couple(incoming, own.get(1))
    return tie_blocks(call, own[0], gates) if 0 in own else None


def _recur(call: Call, source: Tensor, state: object, cells: list[Sequence[Tensor | None]], directions: int) -> None:
    """Each of `cells` is an input and a hidden weight, then any biases, then any projection."""
    gates, steps = GATES[call.name.removesuffix("_cell")], math.prod(source.shape[:-1])
    matrices = [weight for cell in cells for weight in cell if weight is not None and weight.ndim == 2]
    if not all(weight in call.ledger.stored for weight in matrices):
        call.declare_macs(steps * sum(weight.numel() for weight in matrices))
        call.protect_unread(COMPUTES_WEIGHT)
        return
    states = [_features(call, tensor) for tensor in tensors_in(state)]
    incoming = _features(call, source)
    hidden, memory = call.channels(matrices[1]).get(1), None  # they differ only under a projection
    outgoing = None if hidden is None else np.tile(hidden, directions)
    for place, (from_input, from_hidden, *rest) in enumerate(cells):
        assert from_input is not None and from_hidden is not None
        made = [
            _matrix(call, from_input, incoming if place < directions else outgoing, gates, steps),
            _matrix(call, from_hidden, hidden, gates, steps),
        ]
        memory = result = call.couple(*made, *([memory] if place else []))
        for tensor in rest:
            if tensor is not None and tensor.ndim == 2:
                result = _matrix(call, tensor, memory, 1, steps)
            else:
                call.declare_bias(tensor, None if memory is None else np.tile(memory, gates))
        call.couple(hidden, result)
    for tensor, given, own in zip(tensors_in(state), states, (hidden, memory)):
        if given is not None or not call.is_constant(tensor):  # fresh zeros are as wide as the layer asks
            call.couple(given, own)
    results = (hidden, memory) if call.name.endswith("_cell") else (outgoing, hidden, memory)
    for tensor, ids in zip(tensors_in(call.output), results):
        call.emit({} if ids is None else {tensor.ndim - 1: ids}, tensor)


@register_rule(*GATES)
def recurrent(call: Call) -> None:
    packed = isinstance(call.args[3], Sequence)  # the sizes of its batches come second
    state, weights, _, layers, _, _, bidirectional = call.args[1 + packed : 8 + packed]
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    cells = [weights[start : start + each] for start in range(0, len(weights), each)]
    _recur(call, call.args[0], state, cells, directions)


@register_rule(*(f"{name}_cell" for name in GATES))
def cell(call: Call) -> None:
    _recur(call, call.args[0], call.args[1], [call.args[2:]], 1)


@register_rule("pack_padded_sequence", "pad_packed_sequence")
def pack(call: Call) -> None:
    source, result = call.args[0], call.output[0]
    leading = 2 if call.name == "pack_padded_sequence" else 1
    labels = channels_off(call, source, range(leading), MIXES)
    call.emit({axis + result.ndim - source.ndim: ids for axis, ids in labels.items()}, result)
