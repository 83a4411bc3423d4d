"""The second moments of each layer's inputs in the dense model, from one pass that all cuts of it share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from prune_kit.model.layers import Layer
from prune_kit.model.nested import tensors_in
from prune_kit.recovery.batches import Batches
from prune_kit.recovery.drift import is_scores
from prune_kit.recovery.gram import ENOUGH_SAMPLES, Gram, has_gram, inputs_of, with_ones
from prune_kit.recovery.layer_calls import LayerCall, LayerWatcher
from prune_kit.recovery.reading import samples_in

MOST_BYTES_OF_GRAMS = 2**31
CPU_MACS = 5e11  # of the forwards that a CPU makes for them. The matrices take several times that.
SLOW_ROWS = 32  # for each input, where passes are slow


def input_grams(batches: Batches, layers: Sequence[Layer]) -> Iterator[tuple[Layer, Gram]]:
    """For each layer that ran, the Gram matrix of its patches, with a constant 1 as their last entry."""
    layers = [layer for layer in layers if has_gram(layer)]
    for index, layer in enumerate(layers):
        if layer.weight not in batches.grams:
            missing = [other for other in layers[index:] if other.weight not in batches.grams]
            sizes = np.cumsum([4 * other.groups * inputs_of(other) ** 2 for other in missing])
            if sizes[-1] > MOST_BYTES_OF_GRAMS:  # a model this large takes a pass for each part
                batches.grams.clear()
            batches.grams.update(_gathered(batches, missing[: max(1, int((sizes <= MOST_BYTES_OF_GRAMS).sum()))]))
        if (gram := batches.grams[layer.weight]).rows:
            yield layer, gram


def _gathered(batches: Batches, layers: Sequence[Layer]) -> dict[str, Gram]:
    grams, samples = {layer.weight: Gram() for layer in layers}, 0
    generator, answers = torch.Generator().manual_seed(0), set[int]()

    def record(call: LayerCall) -> None:
        for patches in call.patches():
            if batches.is_slow:  # an early layer has far more positions than its few inputs need
                each = call.output.numel() / len(call.arguments["weight"]) / samples_in(batch)
                share = SLOW_ROWS * patches.shape[1] / min(batches.samples, ENOUGH_SAMPLES) / each
                patches = patches[:, :, torch.rand(patches.shape[2], generator=generator) < share]
            grams[call.weight].add(with_ones(patches))

    if batches.device.type == "cpu":
        batches = batches.limited(batches.affordable(CPU_MACS, ENOUGH_SAMPLES))
    for batch in batches.fitted:
        if wanted := [layer for layer in layers if not grams[layer.weight].has_enough(samples)]:
            scores = next(tensors_in(LayerWatcher(batches.reference, wanted).run(batch, record)), None)
            if scores is not None and is_scores(scores) and scores.is_floating_point():
                answers.update(scores.argmax(1).tolist())
                for layer in wanted:
                    grams[layer.weight].unseen = max(0, 1 - len(answers) / scores.shape[1])
        samples += samples_in(batch)
    return grams
