"""How much of a change in a layer's output reaches the model's, for all layers from the same backward passes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from tqdm.auto import tqdm

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.budget import GRADIENTS
from prune_kit.calibration.layer_calls import LayerCall, LayerWatcher
from prune_kit.model.layers import Layer
from prune_kit.model.samples import samples_in

DIRECTIONS = 2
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
    watcher, objective, budget = LayerWatcher(batches.reference, layers), batches.objective, batches.budget
    generator = torch.Generator(batches.device if batches.device.type == "cuda" else "cpu").manual_seed(0)
    calls: list[LayerCall] = []

    def watch(call: LayerCall) -> Tensor:
        output = call.output if call.output.requires_grad else call.output.detach().requires_grad_()
        calls.append(
            replace(call, output=output, arguments=call.arguments | {"input": call.arguments["input"].detach()})
        )
        return output.clone()  # the forward may go on in place

    # This keeps every layer's input and output in float32, so the batches are smaller.
    probes = batches.some(batches.judging, budget.samples(GRADIENTS), max(budget.batch_size // 4, 1))
    for probe in tqdm(probes, "Following errors", unit="batch", leave=False, delay=2, disable=None):
        calls.clear()
        reading = watcher.run(objective.observed(probe), watch, gradients=True)
        for _ in range(DIRECTIONS if calls else 0):
            with torch.enable_grad():
                if (effect := objective.probe(reading, generator)) is None:
                    break
                effect = effect * samples_in(probe) ** 0.5  # the loss is a mean, and each sample should count alike
            try:
                found = torch.autograd.grad(effect, [call.output for call in calls], None, True, allow_unused=True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # a forward that was written for inference alone
                return
            yield samples_in(probe), [pair for pair in zip(calls, found) if pair[1] is not None]
        del reading
