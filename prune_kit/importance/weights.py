"""One score for each kernel or each weight, in one flat tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from prune_kit.compat.fsdp import whole
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.model.layers import Layer, check_finite, pair_sums

ABOVE_ZERO = torch.finfo(torch.float32).tiny


class WeightScorer:
    def __init__(self, layers: Sequence[Layer], lengths: list[int], by_kernel: bool) -> None:
        self.layers, self.lengths, self._by_kernel = layers, lengths, by_kernel

    def reduce(self, values: Sequence[Tensor]) -> Tensor:
        if self._by_kernel:
            return pair_sums(values, signed=True).flat.float()
        return torch.cat([whole(value).reshape(-1) for value in values]).float()

    def l1(self, inputs: ScoringInputs) -> Tensor:
        """A new float32 tensor."""
        l1 = inputs.l1.to(torch.float32, copy=True) if inputs.l1 is not None else self.reduce(inputs.weights).abs_()
        self.check(l1, "weights")
        return l1

    def check(self, flat: Tensor, what: str) -> None:
        if not all(bound.isfinite() for bound in flat.aminmax()):
            check_finite(self.layers, flat.split(self.lengths), what)

    def filled_in(self, scores: Tensor | None, l1: Tensor) -> Tensor:
        """A layer that the criterion can't see, such as a frozen one, goes by L1 at the others' mean level."""
        if scores is None or not scores.any():
            return l1
        parts = zip(scores.split(self.lengths), l1.split(self.lengths))
        level = scores.mean()
        return torch.cat(
            [own if own.any() else level * size / size.mean().clamp_min(ABOVE_ZERO) for own, size in parts]
        )
