"""How much each weight matters. A criterion here is a function from a weight to scores of the same shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prune_kit.layers import Layer
from prune_kit.sharding import whole

Criterion = str | Callable[[Tensor], Tensor]
Reduce = Callable[[Sequence[Tensor]], Tensor]


def per_weight(criterion: Criterion, layers: Sequence[Layer], weights: Sequence[Tensor]) -> list[Tensor]:
    """Scores from the user's function, or the squares that "l2" and "lamp" start from."""
    if not callable(criterion):
        return [weight.float().square() for weight in weights]
    scores = []
    for layer, weight in zip(layers, weights):
        score = criterion(whole(weight.detach()).clone())  # the function may work in place
        if not isinstance(score, Tensor) or score.shape != weight.shape:
            got = f"shape {list(score.shape)}" if isinstance(score, Tensor) else type(score).__name__
            raise ValueError(
                f"criterion must return one score for each weight: layer {layer.name!r} has shape "
                f"{list(weight.shape)}, but it returned {got}."
            )
        scores.append(score.to(weight.device, torch.float32))
    return scores


def lamp(squares: Tensor) -> Tensor:
    """Each score over the sum of those at least as high (Lee et al., 2021), which compares across layers."""
    ascending, order = squares.sort(stable=True)
    # A parallel float scan has no fixed order on a GPU, and ranks must agree to the bit.
    remaining = ascending.cpu().flip(0).cumsum(0).flip(0).to(squares.device)
    return torch.empty_like(squares).scatter_(0, order, ascending / remaining.clamp_min(1e-30))


def distances_to_others(filters: Tensor, alive: Tensor) -> Tensor:
    """FPGM (He et al., 2019): a filter near the geometric median of its layer is the easiest to replace."""
    rows = filters.flatten(1).float()
    return torch.cdist(rows, rows[alive]).sum(1)


class Taylor:
    """First-order estimates of the change in loss, (Σ w·∂L/∂w)², summed over the steps since the last event."""

    def __init__(self) -> None:
        self.total: Tensor | None = None

    def observe(self, weights: Sequence[Tensor], gradients: Sequence[Tensor | None], reduce: Reduce) -> None:
        slopes = [torch.zeros_like(weight) if grad is None else grad for weight, grad in zip(weights, gradients)]
        change = reduce(torch._foreach_mul(list(weights), slopes)).float()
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
        once = Taylor()
        once.observe(weights, [weight.grad for weight in weights], reduce)
        return once.total
