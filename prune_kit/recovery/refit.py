"""Refits the weights that stay, layer by layer, so that each layer's output comes back to what it was."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from prune_kit.calibration.batches import Batches, blaming_the_batch
from prune_kit.calibration.budget import REFIT
from prune_kit.calibration.gram import Gram, with_ones
from prune_kit.calibration.layer_calls import LayerCall
from prune_kit.calibration.moments import is_worth_a_gram, sampled_rows
from prune_kit.graph.tape import SUMS
from prune_kit.model.example import Example
from prune_kit.model.layers import Layer
from prune_kit.model.padding import Padding
from prune_kit.model.samples import samples_in
from prune_kit.recovery.folding import Folding
from prune_kit.recovery.replay import DENSE, PRUNED, Replay
from prune_kit.recovery.unknowns import Unknowns, free_entries, uses_of

# Between a layer and the sum that it feeds, these keep each output a linear function of one channel.
LINEAR_OPS = {"batch_norm", "mul", "dropout", "permute", "transpose", "contiguous", "view", "reshape"}
SLOPE_DAMPING = 0.03


def refit(
    batches: Batches,
    dense: nn.Module,
    pruned: nn.Module,
    layers: Sequence[Layer],
    masks: Sequence[tuple[str, Tensor]],
    bypassed: Collection[str] = (),
) -> None:
    """Refit `pruned`, a masked copy of `dense`, in place.

    Each layer is fed by the pruned and refitted layers before it, so it also makes up for their errors.
    """
    folding, layers = Folding(dense, pruned, layers, masks), [one for one in layers if is_worth_a_gram(batches, one)]
    tensors, sweep = folding.pruned, _Sweep(batches, dense, folding, bypassed)
    free, tape = free_entries(layers, folding.masks, tensors), sweep.replay(0).tape
    firsts = {layer: uses[0] for layer in layers if layer.weight in free and (uses := uses_of(tape, layer))}
    order = sorted(firsts, key=firsts.__getitem__)
    # The most that a batch holds at any layer from each one on.
    held = np.maximum.accumulate(tape.live_bytes[[firsts[layer] for layer in reversed(order)]])[::-1]
    for layer, size in zip(tqdm(order, "Refitting", unit="layer", leave=False, delay=2, disable=None), held):
        unknowns, gram = Unknowns(layer, free[layer.weight], tensors, tape), Gram()
        generator = torch.Generator().manual_seed(0)
        for replay, batch in sweep.at(layer, gram, max(1, int(batches.budget.activation_bytes / max(2 * size, 1)))):
            call, errors = _errors(replay, unknowns, Padding(batch, dense))
            rows = sampled_rows(batches.budget, call, unknowns.inputs, sweep.samples, samples_in(batch), generator)
            errors = errors if rows is None else errors[:, :, rows]
            for patches in call.patches(unknowns.channels, rows):
                own, errors = errors.tensor_split([patches.shape[2]], 2)
                gram.add(with_ones(patches), own)
        if gram.rows:
            unknowns.fit(gram)
    folding.unfold()


class _Sweep:
    """Batches go through the layers together, each op once. More join as the activations shrink and leave room."""

    def __init__(self, batches: Batches, dense: nn.Module, folding: Folding, bypassed: Collection[str]) -> None:
        self._calls, self._dense = batches.some(batches.fitted, batches.budget.samples(REFIT)), dense
        self.samples, self._rows = sum(map(samples_in, self._calls)), batches.budget.machine.rows_per_input
        self._tensors, self._tape, self._bypassed = (folding.dense, folding.pruned), folding.tape, bypassed
        self._replays: list[Replay] = []

    def replay(self, batch: int) -> Replay:
        """This records the batch if it is the next one."""
        if batch == len(self._replays):
            with blaming_the_batch():
                tape = self._tape(self._calls[batch])
            self._replays.append(Replay(tape, self._calls[batch], self._dense, self._tensors, self._bypassed))
        return self._replays[batch]

    def at(self, layer: Layer, gram: Gram, most_batches: int) -> Iterator[tuple[Replay, Example]]:
        """Replays that stand just before a run of `layer`, with their batch, until `gram` has enough."""
        samples = 0
        for batch, call in enumerate(self._calls[:most_batches]):
            if gram.has_enough(samples, self._rows) and batch >= len(self._replays):
                return
            replay = self.replay(batch)
            steps = uses_of(replay.tape, layer)
            if not steps or steps[0] < replay.position:  # this batch takes another path
                continue
            replay.run_to(steps[0])
            if gram.has_enough(samples, self._rows):
                continue
            samples += samples_in(call)
            ahead = replay.fork() if len(steps) > 1 else replay  # its own run must see the refitted weight
            for step in steps:
                ahead.run_to(step)
                yield ahead, call


def _errors(replay: Replay, unknowns: Unknowns, padding: Padding) -> tuple[LayerCall, Tensor]:
    """The pruned layer's run, and how far each row of its output is from what it should be."""
    step = replay.tape.steps[replay.position]
    args, kwargs = replay.arguments(PRUNED, step)
    call = LayerCall.of(unknowns.layer.weight, step.op, args, kwargs, step.op(*args, **kwargs), padding)
    errors = call.as_rows(replay.results(DENSE, step)[0] - call.output + _error_of_sum(replay, call))
    return call, errors if unknowns.channels is None else errors[:, unknowns.rows]


def _error_of_sum(replay: Replay, call: LayerCall) -> Tensor | float:
    """For a layer that ends a residual branch: the change of its output that would mend the sum's other term."""
    own = replay.tape.steps[replay.position].outputs[0]
    value, chain = own, []
    while (step := replay.tape.only_reader(value)) and step.name in LINEAR_OPS and step.reads == [value]:
        chain.append(step)
        value = step.outputs[0]
    if not (step and step.name in SUMS and not step.kwargs):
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
