"""Gram matrices of a layer's patches, summed chunk by chunk so that memory does not grow with the data."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from prune_kit.model.layers import Layer

# A Gram matrix has the square of this many entries. Wider layers go by L1, and are not refitted.
MOST_INPUTS = 10_000
STRIP = 600  # rows of it in one product. Fewer would leave a GPU half idle.
DAMPING = 1e-3
# With few rows for each unknown, a fit follows noise. This much more damping applies at one row each.
SCARCITY_DAMPING = 0.1
ENOUGH_SAMPLES = 256  # a layer that has the rows that it needs takes no more samples than this


def inputs_of(layer: Layer) -> int:
    """How many values each output reads."""
    return layer.shape[0] if layer.flipped else math.prod(layer.shape[1:])


def has_gram(layer: Layer) -> bool:
    return (layer.flipped or not layer.transposed) and inputs_of(layer) <= MOST_INPUTS


def with_ones(patches: Tensor) -> Tensor:
    """The input that a bias weighs."""
    return torch.cat([patches, torch.ones_like(patches[:, :1])], 1)


class Gram:
    """XᵀX for each group of a layer, and XᵀE for targets E where they are given."""

    def __init__(self) -> None:
        self.rows = 0
        self._inputs, self._is_whole = torch.zeros(()), True
        self.targets: Tensor = torch.zeros(())

    @classmethod
    def of(cls, rows: int, inputs: Tensor, targets: Tensor) -> Gram:
        gram = cls()
        gram.rows, gram._inputs, gram.targets = rows, inputs, targets
        return gram

    @property
    def inputs(self) -> Tensor:
        if not self._is_whole:
            for strip in self._strips():
                self._inputs[:, strip.stop :, strip] = self._inputs[:, strip, strip.stop :].mT.clone()
            self._is_whole = True
        return self._inputs

    def _strips(self) -> list[slice]:
        count = self._inputs.shape[1]
        height = math.ceil(count / math.ceil(count / STRIP))
        return [slice(start, start + height) for start in range(0, count, height)]

    def add(self, patches: Tensor, targets: Tensor | None = None) -> None:
        groups, count = patches.shape[:2]
        if not self.rows:
            self._inputs = patches.new_zeros(groups, count, count)
        # The product is most of a calibration's time, and it is symmetric, so each strip starts at the diagonal.
        for strip in self._strips():
            self._inputs[:, strip, strip.start :] += patches[:, strip] @ patches[:, strip.start :].mT
        self._is_whole = False
        if targets is not None:
            self.targets = targets @ patches.mT + self.targets
        self.rows += patches.shape[2]

    def has_enough(self, samples: int, rows_per_input: int) -> bool:
        return samples >= ENOUGH_SAMPLES and self.rows >= rows_per_input * max(self._inputs.shape, default=1)

    def damping(self, layer: str) -> Tensor:
        """What to add to the diagonal: positive even for dead channels, so that the matrix is never singular."""
        if not (self.inputs.isfinite().all() and self.targets.isfinite().all()):
            raise ValueError(
                f"Layer {layer!r} meets NaN or infinite values on the calibration data. Nothing was pruned."
            )
        diagonal = self.inputs.diagonal(dim1=1, dim2=2)
        strength = DAMPING + SCARCITY_DAMPING * min(diagonal.shape[1] / self.rows, 2) ** 2
        damping = strength * (diagonal + 0.1 * diagonal.mean()) + 1e-12
        # Over millions of nearly equal rows, rounding can outgrow that, and leave a negative eigenvalue.
        while torch.linalg.cholesky_ex(self.inputs + torch.diag_embed(damping / 2))[1].any():
            damping = damping * 4
        return damping


def most_precise(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
