"""Under weight norm, a layer is scored by the weight that it computes, not by the direction that it stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from prune_kit.compat.fsdp import whole
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.model.layers import Layer, folded, pair_sums


def with_magnitudes(inputs: ScoringInputs, layers: Sequence[Layer]) -> ScoringInputs:
    tensors = folded(inputs.tensors(), layers)
    weights = [whole(tensors[layer.weight]) for layer in layers]
    return replace(inputs, weights=weights, l1=None if inputs.l1 is None else pair_sums(weights).flat)
