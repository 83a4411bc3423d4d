"""Gradients, gathered between two events."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prune_kit.compat.pytorch import multiply_each

Reduce = Callable[[Sequence[Tensor]], Tensor]


class TaylorSums:
    """First-order estimates of the change in loss, (Σ w·∂L/∂w)², summed over the steps since the last event."""

    def __init__(self) -> None:
        self.total: Tensor | None = None

    def observe(self, weights: Sequence[Tensor], gradients: Sequence[Tensor | None], reduce: Reduce) -> None:
        slopes = [torch.zeros_like(weight) if grad is None else grad for weight, grad in zip(weights, gradients)]
        change = reduce(multiply_each(weights, slopes)).float()
        # Each step counts the same. That cancels a loss scale, and a step that overflowed counts for nothing.
        squares = (change / change.abs().max()).square()
        share = (squares / squares.sum()).nan_to_num(0.0)
        self.total = share if self.total is None else self.total.to(share.device) + share

    def scores(self, weights: Sequence[Tensor], reduce: Reduce) -> Tensor | None:
        """None if no gradient has been seen, either through `attach` or lying on the weights now."""
        if self.total is not None:
            return self.total.to(weights[0].device)
        if all(weight.grad is None for weight in weights):
            return None
        once = TaylorSums()
        once.observe(weights, [weight.grad for weight in weights], reduce)
        return once.total
