"""The second moments of each layer's inputs in the dense model, from one pass that all cuts of it share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.budget import GRAMS, Budget
from prune_kit.calibration.gram import ENOUGH_SAMPLES, Gram, gram_bytes, has_gram, inputs_of, with_ones
from prune_kit.calibration.layer_calls import LayerCall, LayerWatcher
from prune_kit.model.layers import Layer
from prune_kit.model.samples import samples_in


def is_worth_a_gram(batches: Batches, layer: Layer) -> bool:
    """Factoring one is cubic in the layer's inputs. For a wide layer, that pays only if it has a row for each."""
    if not has_gram(layer) or inputs_of(layer) <= batches.budget.machine.widest:
        return has_gram(layer)
    values = sum(step.outputs[0].shape.numel() for _, step in batches.tape.users.get(layer.weight, ()))
    rows = values / layer.shape[layer.flipped] / samples_in(batches.first)
    return rows * min(batches.samples, batches.budget.samples(GRAMS)) >= inputs_of(layer)


def input_grams(batches: Batches, layers: Sequence[Layer]) -> Iterator[tuple[Layer, Gram]]:
    """For each layer that ran, the Gram matrix of its patches, with a constant 1 as their last entry."""
    layers, room = [layer for layer in layers if is_worth_a_gram(batches, layer)], batches.budget.gram_bytes
    for index, layer in enumerate(layers):
        if layer.weight not in batches.grams:
            missing = [other for other in layers[index:] if other.weight not in batches.grams]
            sizes = np.cumsum([gram_bytes(other) for other in missing])
            if sizes[-1] + sum(gram.nbytes for gram in batches.grams.values()) > room:
                batches.grams.clear()  # a model this large takes a pass for each part
            batches.grams.update(_gathered(batches, missing[: max(1, int((sizes <= room).sum()))]))
        if (gram := batches.grams[layer.weight]).rows:
            yield layer, gram


def sampled_rows(
    budget: Budget, call: LayerCall, inputs: int, samples: int, in_batch: int, generator: torch.Generator
) -> Tensor | None:
    """The positions that a layer takes, or None for all. An early one has far more than its few inputs need."""
    count = budget.machine.rows_per_input * inputs * in_batch // min(samples, ENOUGH_SAMPLES) + 1
    if count > call.rows / 2:  # picking them would take longer than it saves
        return None
    return torch.randint(call.rows, (count,), generator=generator).sort().values.to(call.output.device)


def _gathered(batches: Batches, layers: Sequence[Layer]) -> dict[str, Gram]:
    budget, grams = batches.budget, {layer.weight: Gram() for layer in layers}
    calls = batches.some(batches.fitted, budget.samples(GRAMS))
    total, samples = sum(map(samples_in, calls)), 0
    # Each layer has its own, so that its matrix does not depend on which others are gathered with it.
    generators = {name: torch.Generator().manual_seed(0) for name in grams}

    def record(call: LayerCall) -> None:
        inputs = call.arguments["weight"][0].numel()
        rows = sampled_rows(budget, call, inputs, total, samples_in(batch), generators[call.weight])
        for patches in call.patches(rows=rows):
            grams[call.weight].add(with_ones(patches))

    for batch in tqdm(calls, "Calibrating", unit="batch", leave=False, delay=2, disable=None):
        wanted = [one for one in layers if not grams[one.weight].has_enough(samples, budget.machine.rows_per_input)]
        if not wanted:
            break
        LayerWatcher(batches.reference, wanted).run(batch, record)
        samples += samples_in(batch)
    return grams
