"""Optimal Brain Surgeon on whole units: which to remove first, given what the others can stand in for."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

# Removed between two updates of the inverse: a share of the units left, and at least a share of all.
ROUND_SHARE, SMALLEST_ROUND = 1 / 10, 1 / 32


def eliminate(readers: list[tuple[Tensor, Tensor, Tensor]], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The order of removal, and the squared error that each adds.

    A reader is a layer's inverse Gram matrix, its weights, and the columns of each unit.
    """
    blocks = [_by_unit(*reader) for reader in readers]
    left = torch.arange(count, device=readers[0][1].device)
    order, losses = [], []
    while len(left):
        estimates = torch.stack([_alone(*block) for block in blocks]).sum(0)
        size = max(1, int(len(left) * ROUND_SHARE), int(count * SMALLEST_ROUND))
        lowest, chosen = (part[:size] for part in torch.sort(estimates, stable=True))
        # Two copies of a channel are each free to remove, but not both. Put off whatever turns out dearer together.
        factors = [_factor(*block, chosen) for block in blocks]
        fair = sum(added for _, _, added in factors) <= 2 * lowest[-1]
        fair[0] = True
        if len(chosen := chosen[fair]) < len(fair):
            factors = [_factor(*block, chosen) for block in blocks]
        rest = torch.ones_like(left, dtype=torch.bool).index_fill_(0, chosen, False).nonzero()[:, 0]
        blocks = [_without(*block, *factor[:2], chosen, rest) for block, factor in zip(blocks, factors)]
        order.append(left[chosen])
        losses.append(torch.stack([added for _, _, added in factors]).sum(0))
        left = left[rest]
    return torch.cat(order).cpu().numpy(), torch.cat(losses).cpu().double().numpy()


def _by_unit(inverse: Tensor, weight: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse as [groups, units, width, units, width], and the weights as [groups, rows, units, width]."""
    inverse = inverse[:, columns.reshape(-1, 1), columns.flatten()]
    return inverse.reshape(-1, *columns.shape, *columns.shape), weight[:, :, columns]


def _alone(inverse: Tensor, weight: Tensor) -> Tensor:
    if weight.shape[3] == 1:
        return (weight[..., 0].square().sum(1) / inverse[:, :, 0, :, 0].diagonal(dim1=1, dim2=2)).sum(0)
    own, columns = inverse.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2), weight.permute(0, 2, 3, 1)
    return torch.linalg.solve_ex(own, columns @ columns.mT)[0].diagonal(dim1=2, dim2=3).sum((0, 2))


def _factor(inverse: Tensor, weight: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The Cholesky factor of the chosen block, the weights whitened by it, and each unit's loss in turn."""
    # A block of a damped inverse always has one, and checking would wait for the GPU.
    factor = torch.linalg.cholesky_ex(inverse[:, chosen][:, :, :, chosen].flatten(3).flatten(1, 2))[0]
    whitened = torch.linalg.solve_triangular(factor, weight[:, :, chosen].flatten(2).mT, upper=False)
    return factor, whitened, whitened.square().sum((0, 2)).view(len(chosen), -1).sum(1)


def _without(
    inverse: Tensor, weight: Tensor, factor: Tensor, whitened: Tensor, chosen: Tensor, rest: Tensor
) -> tuple[Tensor, Tensor]:
    across = inverse[:, chosen][:, :, :, rest].flatten(3).flatten(1, 2)
    across = torch.linalg.solve_triangular(factor, across, upper=False)
    # One gather and a product in place, since the inverse may be the largest tensor of the whole cut.
    width = inverse.shape[2]
    columns = (rest[:, None] * width + torch.arange(width, device=rest.device)).flatten()
    inverse = inverse.flatten(3).flatten(1, 2)[:, columns[:, None], columns].baddbmm_(across.mT, across, alpha=-1)
    weight = weight[:, :, rest]
    weight -= (whitened.mT @ across).view(weight.shape)
    return inverse.reshape(len(inverse), len(rest), width, len(rest), width), weight
