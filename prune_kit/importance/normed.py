"""Under weight norm, a layer is scored by the weight that it computes, not by the direction that it stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from prune_kit.compat.fsdp import whole
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.model.layers import Layer, pair_sums


def with_magnitudes(inputs: ScoringInputs, layers: Sequence[Layer]) -> ScoringInputs:
    if not any(layer.magnitude for layer in layers):
        return inputs
    tensors = inputs.tensors()

    def computed(layer: Layer, direction: Tensor) -> Tensor:
        if layer.magnitude is None:
            return whole(direction)
        values = whole(direction)
        return values * (whole(tensors[layer.magnitude.name]) / torch.norm_except_dim(values, 2, layer.magnitude.axis))

    weights = list(map(computed, layers, inputs.weights))
    return replace(inputs, weights=weights, l1=None if inputs.l1 is None else pair_sums(weights).flat)
