"""Picking the lowest of many scores, in linear time and with ties going to the first."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

# Non-negative floats sort as their bits do. 4,096 buckets fit a GPU block's shared memory.
BUCKET_SHIFT = 19
BUCKETS = 2 ** (31 - BUCKET_SHIFT)


def lowest(scores: Tensor, amount: float, lengths: Sequence[int] = (), costs: Sequence[float] = ()) -> Tensor:
    """True for the fewest lowest of the float32 `scores` >= 0 that are worth `amount`.

    Each is worth 1, or `costs[i]` in the i-th run of `lengths`.
    """
    if amount <= 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    if len(set(costs)) <= 1:
        lengths, costs = [len(scores)], costs[:1] or [1]
    worth = torch.tensor(costs, dtype=torch.float64)
    buckets = scores.view(torch.int32) >> BUCKET_SHIFT
    counts = torch.stack([run.bincount(minlength=BUCKETS) for run in buckets.split(list(lengths))]).cpu()
    totals = (worth @ counts.double()).cumsum(0)
    edge = int(torch.searchsorted(totals, min(amount, float(totals[-1]))))
    chosen = buckets < edge

    # Only the bucket in which the amount is reached needs sorting.
    border = (buckets == edge).nonzero()[:, 0]
    order = scores[border].argsort(stable=True)
    each = worth.repeat_interleave(counts[:, edge])[order.cpu()] if len(costs) > 1 else worth.expand(len(border))
    needed = amount - (float(totals[edge - 1]) if edge else 0)
    chosen[border[order[: int(torch.searchsorted(each.cumsum(0), needed)) + 1]]] = True
    return chosen


def lower_two_of_four(scores: Tensor) -> Tensor:
    """True for the lower two of every four neighbouring input channels (axis 1)."""
    fours = scores.unflatten(1, (-1, 4))
    return (
        torch.zeros_like(fours, dtype=torch.bool)
        .scatter_(2, fours.argsort(dim=2, stable=True)[:, :, :2], True)
        .flatten(1, 2)
    )
