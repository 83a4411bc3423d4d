"""How much of a change in a layer's output reaches the model's, for all layers from the same backward passes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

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
Key = TypeVar("Key")
Reduce = Callable[[LayerCall, Tensor, int], Iterator[tuple[Key, Tensor]]]  # from a run, its gradient and its samples


def output_sensitivities(batches: Batches, layers: Collection[Layer]) -> dict[str, Tensor]:
    """For each output channel of each layer, the mean square of its gradient. Layers that get none are left out."""

    def squares(call: LayerCall, gradient: Tensor, samples: int) -> Iterator[tuple[str, Tensor]]:
        yield call.weight, call.as_rows(gradient).square().sum(2)

    totals: dict[str, Tensor] = {}
    for sums in _backward_passes(batches, layers, squares):
        totals |= {name: totals.get(name, 0) + one for name, one in sums.items()}
    return {name: total for name, total in totals.items() if total.isfinite().all() and total.any()}


def output_losses(batches: Batches, changes: Mapping[Layer, Sequence[Change]]) -> dict[int, float]:
    """The loss that the changes with each number cause together, to first order, on samples that were not fitted."""
    by_weight = {layer.weight: own for layer, own in changes.items()}

    def effects(call: LayerCall, gradient: Tensor, samples: int) -> Iterator[tuple[int, Tensor]]:
        for number, weight, bias in by_weight[call.weight]:
            product = call.with_weight(weight, bias) * gradient
            # Within a sample, errors add up before they are squared, as they do in a pooling.
            each = product.reshape(samples, -1).sum(1) if len(product) % samples == 0 else product.sum() / samples**0.5
            yield number, each.expand(samples)

    totals: dict[int, Tensor] = {}
    for sums in _backward_passes(batches, changes, effects):
        totals |= {number: totals.get(number, 0) + effect.square().sum() for number, effect in sums.items()}
    return {number: float(total) for number, total in totals.items()}


def _backward_passes(batches: Batches, layers: Collection[Layer], reduce: Reduce[Key]) -> Iterator[dict[Key, Tensor]]:
    """For each batch and each random direction of the outputs, the sums of what `reduce` gives at each run of a layer.

    Each gradient is reduced as soon as it is there, since together they are as large as the activations.
    """
    watcher, objective, budget = LayerWatcher(batches.reference, layers), batches.objective, batches.budget
    generator = torch.Generator(batches.device if batches.device.type == "cuda" else "cpu").manual_seed(0)
    zero = torch.zeros((), device=batches.device, requires_grad=True)  # its gradient leads through every layer's
    sums: dict[Key, Tensor] = {}

    def add(call: LayerCall, samples: int, gradient: Tensor | None) -> None:
        for key, term in reduce(call, gradient, samples) if gradient is not None else ():
            sums[key] = sums.get(key, 0) + term

    def watch(samples: int, call: LayerCall) -> Tensor:
        if (output := call.output + zero).requires_grad:
            shape_only = zero.detach().expand_as(output)
            arguments = call.arguments | {"input": call.arguments["input"].detach()}
            output.register_hook(partial(add, replace(call, output=shape_only, arguments=arguments), samples))
        return output

    # This keeps every layer's input in float32, so the batches are smaller.
    probes = batches.some(batches.judging, budget.samples(GRADIENTS), max(budget.batch_size // 4, 1))
    for probe in tqdm(probes, "Following errors", unit="batch", leave=False, delay=2, disable=None):
        reading = watcher.run(objective.observed(probe), partial(watch, samples_in(probe)), gradients=True)
        for _ in range(DIRECTIONS):
            with torch.enable_grad():
                if (effect := objective.probe(reading, generator)) is None or not effect.requires_grad:
                    break
                effect = effect * samples_in(probe) ** 0.5  # the loss is a mean, and each sample should count alike
            try:
                torch.autograd.grad(effect, zero, retain_graph=True, allow_unused=True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # a forward that was written for inference alone
                return
            yield dict(sums)
            sums.clear()
        del reading, effect  # their graph, before the next one is made
