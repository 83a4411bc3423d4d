"""Refits the weights that stay, layer by layer, so that each layer's output comes back to what it was."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from prune_kit.graph.tape import SUMS, OpCall, Stored, Tape, Value
from prune_kit.model.layers import Layer
from prune_kit.model.naming import named_tensors
from prune_kit.recovery.batches import Batches, blaming_the_batch
from prune_kit.recovery.gram import Gram, has_gram
from prune_kit.recovery.layer_calls import LayerCall, bias_argument, uses_as_stored, weight_argument
from prune_kit.recovery.reading import samples_in
from prune_kit.recovery.replay import DENSE, PRUNED, Replay
from prune_kit.recovery.solver import solve

MOST_BYTES_HELD = 2**32  # of activations, for the two models together
# Between a layer and the sum that it feeds, these keep each output a linear function of one channel.
LINEAR_OPS = {"batch_norm", "mul", "dropout", "permute", "transpose", "contiguous", "view", "reshape"}
SLOPE_DAMPING = 0.1
AIM_AT_SUM = True


def refit(
    batches: Batches, dense: nn.Module, pruned: nn.Module, layers: Sequence[Layer], masks: Sequence[tuple[str, Tensor]]
) -> None:
    """Refit `pruned`, a masked copy of `dense`, in place.

    Each layer is fed by the pruned and refitted layers before it, so it also makes up for their errors.
    """
    tensors = named_tensors(pruned)
    free = {
        layer.weight: torch.ones_like(tensors[layer.weight], dtype=torch.bool) for layer in filter(has_gram, layers)
    }
    for name, mask in masks:
        if name in free:
            free[name] &= mask
    by_name, sweep = {layer.weight: layer for layer in layers}, _Sweep(batches, dense, pruned, layers)
    order = [name for name in sweep.uses(0) if name in free]
    for name in tqdm(order, desc="Refitting", unit="layer", leave=False, delay=2, disable=None):
        if free[name].any():
            _refit_layer(sweep, by_name[name], free[name], tensors)


class _Sweep:
    """Batches go through the layers together, each op once. More join as the activations shrink and leave room."""

    def __init__(self, batches: Batches, dense: nn.Module, pruned: nn.Module, layers: Sequence[Layer]) -> None:
        self._calls, self._dense = batches.fitted, dense
        self._layers = {layer.weight: layer for layer in layers}
        self._tensors = named_tensors(dense), named_tensors(pruned)
        self._replays: list[tuple[Replay, dict[str, list[int]]]] = []

    def uses(self, batch: int) -> dict[str, list[int]]:
        """The steps at which each weight runs. This records the batch if it is the next one."""
        if batch == len(self._replays):
            with blaming_the_batch():
                tape, uses = Tape(self._dense, self._calls[batch]), defaultdict(list)
            for index, step in enumerate(tape.steps):
                weight = weight_argument(step.name, step.args, step.kwargs)
                layer = self._layers.get(weight.name) if isinstance(weight, Stored) else None
                if layer and uses_as_stored(step.name, layer) and step.outputs[0].bytes:
                    uses[weight.name].append(index)
            self._replays.append((Replay(tape, self._calls[batch], self._dense, self._tensors), dict(uses)))
        return self._replays[batch][1]

    def at(self, weight: str, gram: Gram) -> Iterator[Replay]:
        """Replays that stand just before a use of `weight`, until `gram` has enough."""
        first, uses = self._replays[0]
        pauses = [steps[0] for steps in uses.values() if steps[0] >= uses[weight][0]]
        room = max(1, int(MOST_BYTES_HELD / max(2 * first.tape.live_bytes[pauses].max(), 1)))
        samples = 0
        for batch, call in enumerate(self._calls[:room]):
            if gram.has_enough(samples) and batch >= len(self._replays):
                return
            steps, replay = self.uses(batch).get(weight, []), self._replays[batch][0]
            if not steps or steps[0] < replay.position:  # this batch takes another path
                continue
            replay.run_to(steps[0])
            if gram.has_enough(samples):
                continue
            samples += samples_in(call)
            ahead = replay.fork() if len(steps) > 1 else replay  # its own run must see the refitted weight
            for step in steps:
                ahead.run_to(step)
                yield ahead


def _refit_layer(sweep: _Sweep, layer: Layer, free: Tensor, tensors: Mapping[str, Tensor]) -> None:
    weight, free = layer.outputs_first(tensors[layer.weight]), layer.outputs_first(free)
    # Leave out the rows and input channels that are gone, where groups allow.
    rows, channels = torch.arange(len(weight), device=weight.device), None
    if layer.groups == 1:
        rows, channels = (free.transpose(0, axis).flatten(1).any(1).nonzero()[:, 0] for axis in (0, 1))
    gram, offset = Gram(), None
    for replay in sweep.at(layer.weight, gram):
        step = replay.tape.steps[replay.position]
        args, kwargs = replay.arguments(PRUNED, step)
        call = LayerCall.of(layer.weight, step.op, args, kwargs, step.op(*args, **kwargs))
        errors, start = call.as_rows(replay.results(DENSE, step)[0] - call.output + _error_of_sum(replay, call)), 0
        errors, offset = errors if channels is None else errors[:, rows], _offset(replay.tape, step, call, tensors)
        for patches in call.patches(channels):
            if offset:
                patches = torch.cat([patches, torch.ones_like(patches[:, :1])], 1)
            gram.add(patches, errors[:, :, start : start + patches.shape[2]])
            start += patches.shape[2]
    if not gram.rows:
        return

    block = (rows,) if channels is None else (rows[:, None], channels)
    unknown = free[block].reshape(layer.groups, -1, math.prod(free[block].shape[1:]))
    if offset:
        unknown = torch.cat([unknown, unknown.any(2, keepdim=True)], 2)
    change = solve(gram.inputs, gram.damping(layer.name), gram.targets, unknown).flatten(0, 1)
    if offset:
        offset[0][rows] += offset[1] * change[:, -1]
        change = change[:, :-1]
    weight[block] += change.reshape(weight[block].shape)


def _offset(tape: Tape, step: OpCall, call: LayerCall, tensors: Mapping[str, Tensor]) -> tuple[Tensor, int] | None:
    """What can shift the layer's outputs, and its sign: a bias, or the mean of a norm that is their only reader."""
    bias = bias_argument(step.name, step.args, step.kwargs)
    if isinstance(bias, Stored) and tensors[bias.name].shape == call.arguments["weight"].shape[:1]:
        return tensors[bias.name], 1
    reader = _only_reader(tape, step.outputs[0])
    if reader and reader.name == "batch_norm" and call.output.ndim == call.arguments["weight"].ndim:
        mean = reader.argument(1, "running_mean")
        return (tensors[mean.name], -1) if isinstance(mean, Stored) else None
    return None


def _only_reader(tape: Tape, value: Value) -> OpCall | None:
    readers = tape.readers.get(value, [])
    return tape.steps[readers[0]] if len(readers) == 1 and readers[0] < len(tape.steps) else None


def _error_of_sum(replay: Replay, call: LayerCall) -> Tensor | float:
    """For a layer that ends a residual branch: the change of its output that would mend the sum's other term."""
    own = replay.tape.steps[replay.position].outputs[0]
    value, chain = own, []
    while (step := _only_reader(replay.tape, value)) and step.name in LINEAR_OPS and step.reads == [value]:
        chain.append(step)
        value = step.outputs[0]
    if not (AIM_AT_SUM and step and step.name in SUMS and not step.kwargs):
        return 0.0
    others = [other for other in step.reads if other in replay.values[DENSE] and other.shape == value.shape]
    if not others:
        return 0.0
    error = replay.values[DENSE][others[0]] - replay.values[PRUNED][others[0]]
    if not chain:
        return error

    def through_chain(output: Tensor) -> Tensor:
        output = output.clone()
        for link in chain:
            output = replay.results(PRUNED, link, {link.reads[0]: output})[0]
        return output

    with torch.enable_grad():
        output = torch.zeros_like(call.output, requires_grad=True)
        result = through_chain(output)
        slopes = torch.autograd.grad(result, output, torch.ones_like(result), retain_graph=True)[0].square()
        pulled = torch.autograd.grad(result, output, error)[0]
    # A channel that its norm has all but switched off would need huge weights.
    return pulled / (slopes + SLOPE_DAMPING * slopes.mean() + 1e-30)
