"""Damped least squares, in which each row of the solution has its own unknowns."""

from __future__ import annotations

import torch
from torch import Tensor

from prune_kit.calibration.gram import damped_factor

MOST_ITERATIONS = 200
TOLERANCE = 1e-4


def solve(gram: Tensor, damping: Tensor, targets: Tensor, unknown: Tensor) -> Tensor:
    """Solve `x (gram + diag(damping)) = targets` for the entries of each row of x that are `unknown`; others are 0.

    Conjugate gradients serve all rows at once even though each has its own mask, where a factorisation would not.
    """
    if unknown.all():
        factor = damped_factor(gram, damping)[0]  # cholesky_solve would copy it
        half = torch.linalg.solve_triangular(factor.mT, targets, upper=True, left=False)
        return torch.linalg.solve_triangular(factor, half, upper=False, left=False)
    damping = damping[:, None]
    scale = unknown / (gram.diagonal(dim1=1, dim2=2)[:, None] + damping)
    solution, residual = torch.zeros_like(targets), targets.clone()
    direction = residual * scale
    size = start = (residual * direction).sum(2, keepdim=True)
    for iteration in range(MOST_ITERATIONS):
        unsolved = size > start * TOLERANCE**2
        if iteration % 10 == 0 and not unsolved.any():  # asking waits for the GPU
            break
        image = direction @ gram + direction * damping
        curvature = (direction * image).sum(2, keepdim=True)
        length = torch.where(unsolved & (curvature > 0), size / curvature, 0)
        solution += length * direction
        residual -= length * image
        previous, size = size, (residual.square() * scale).sum(2, keepdim=True)
        direction = residual * scale + torch.where(unsolved, size / previous, 0) * direction
    return solution
