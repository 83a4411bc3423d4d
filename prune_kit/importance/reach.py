"""How much of a change in a layer's output reaches the model's, for all layers from the same backward passes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from prune_kit.model.layers import Layer
from prune_kit.recovery.batches import FEW_SAMPLES, Batches
from prune_kit.recovery.drift import comparable, random_direction
from prune_kit.recovery.layer_calls import LayerCall, LayerWatcher
from prune_kit.recovery.reading import samples_in

PROBE_SAMPLES, DIRECTIONS = 128, 2
Change = tuple[int, Tensor, Tensor]  # a number that it goes by, and what it adds to a layer's weight and to its outputs


def output_sensitivities(batches: Batches, layers: Collection[Layer]) -> dict[str, Tensor]:
    """For each output channel of each layer, the mean square of its gradient. Layers that get none are left out."""
    totals: dict[str, Tensor] = {}
    for _, gradients in _gradients(batches, layers):
        for call, gradient in gradients:
            totals[call.weight] = totals.get(call.weight, 0) + call.as_rows(gradient).square().sum(2)
    return {name: total for name, total in totals.items() if total.isfinite().all() and total.any()}


def output_losses(batches: Batches, changes: Mapping[Layer, Sequence[Change]]) -> dict[int, float]:
    """The loss that the changes with each number cause together, to first order, on samples that were not fitted."""
    totals: dict[int, Tensor] = {}
    by_weight = {layer.weight: own for layer, own in changes.items()}
    for samples, gradients in _gradients(batches, changes):
        effects: dict[int, Tensor] = {}
        for call, gradient in gradients:
            for number, weight, bias in by_weight[call.weight]:
                product = call.with_weight(weight, bias) * gradient
                # Within a sample, errors add up before they are squared, as they do in a pooling.
                each = (
                    product.reshape(samples, -1).sum(1) if len(product) % samples == 0 else product.sum() / samples**0.5
                )
                effects[number] = effects.get(number, 0) + each.expand(samples)
        totals |= {number: totals.get(number, 0) + effect.square().sum() for number, effect in effects.items()}
    return {number: float(total) for number, total in totals.items()}


def _gradients(batches: Batches, layers: Collection[Layer]) -> Iterator[tuple[int, list[tuple[LayerCall, Tensor]]]]:
    """For each batch and each random direction of the outputs, the gradient at each run of a layer."""
    watcher, generator = LayerWatcher(batches.reference, layers), torch.Generator().manual_seed(0)
    calls: list[LayerCall] = []

    def watch(call: LayerCall) -> Tensor:
        output = call.output if call.output.requires_grad else call.output.detach().requires_grad_()
        calls.append(
            replace(call, output=output, arguments=call.arguments | {"input": call.arguments["input"].detach()})
        )
        return output.clone()  # the forward may go on in place

    for probe in batches.probes(FEW_SAMPLES if batches.is_slow else PROBE_SAMPLES, max(1, batches.batch_size // 6)):
        calls.clear()
        output = watcher.run(probe, watch, gradients=True)
        with torch.enable_grad():
            pairs = [pair for pair in comparable(batches, output, output) if pair[0].requires_grad]
        for _ in range(DIRECTIONS if pairs and calls else 0):
            directions = [random_direction(wanted.detach(), generator) for _, wanted in pairs]
            sources = [call.output for call in calls]
            try:
                found = torch.autograd.grad([ours for ours, _ in pairs], sources, directions, True, allow_unused=True)
            except RuntimeError:  # a forward that was written for inference alone
                return
            yield samples_in(probe), [pair for pair in zip(calls, found) if pair[1] is not None]
