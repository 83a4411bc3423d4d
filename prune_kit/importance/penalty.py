"""A group-sparsity penalty on the fused op."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from prune_kit.model.layers import pair_sums

SMOOTHING = 1e-12  # keeps the gradient of a group of zeros at zero


def group_lasso(weights: Sequence[Tensor], granularity: str) -> Tensor:
    """The sum of the L2 norms of what `granularity` removes together: kernels, or rows and columns, or weights."""
    if granularity in ("weight", "2:4"):
        return pair_sums(weights).flat.sum()
    squares = pair_sums([weight.float().square() for weight in weights], signed=True)
    if granularity == "kernel":
        return (squares.flat + SMOOTHING).sqrt().sum()
    sums = [squares[index].sum(axis) for index in range(len(weights)) for axis in (0, 1)]
    return (torch.cat(sums) + SMOOTHING).sqrt().sum()
