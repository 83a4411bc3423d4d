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
    """XᵀX for each group of a layer, and XᵀE for targets E where they are given.

    XᵀX is symmetric, and most of a calibration's time and memory. So it is held in strips that start at the diagonal.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._strips: list[Tensor] = []
        self.targets: Tensor = torch.zeros(())

    @classmethod
    def of(cls, rows: int, inputs: Tensor, targets: Tensor) -> Gram:
        gram = cls()
        gram.rows, gram._strips, gram.targets = rows, [inputs], targets
        return gram

    @property
    def _count(self) -> int:
        return self._strips[0].shape[2] if self._strips else 1

    @property
    def inputs(self) -> Tensor:
        """The whole matrix, which is built anew each time."""
        if len(self._strips) == 1:
            return self._strips[0]
        whole = self._strips[0].new_empty(len(self._strips[0]), self._count, self._count)
        for strip in self._strips:
            start = self._count - strip.shape[2]
            whole[:, start:, start : start + strip.shape[1]] = strip.mT
            whole[:, start : start + strip.shape[1], start:] = strip
        return whole

    @property
    def nbytes(self) -> int:
        return sum(strip.nbytes for strip in self._strips)

    def add(self, patches: Tensor, targets: Tensor | None = None) -> None:
        groups, count = patches.shape[:2]
        if not self._strips:
            self._strips = [patches.new_zeros(groups, *shape) for shape in _strip_shapes(count)]
        for strip in self._strips:
            rest = patches[:, count - strip.shape[2] :]
            strip += rest[:, : strip.shape[1]] @ rest.mT
        if targets is not None:
            self.targets = targets @ patches.mT + self.targets
        self.rows += patches.shape[2]

    def has_enough(self, samples: int, rows_per_input: int) -> bool:
        return samples >= ENOUGH_SAMPLES and self.rows >= rows_per_input * self._count

    def damped(self, layer: str) -> tuple[Tensor, Tensor]:
        """`inputs`, and what to add to its diagonal. That is positive even for dead channels, so it has an inverse."""
        if not all(part.sum().isfinite() for part in (*self._strips, self.targets)):
            raise ValueError(
                f"Layer {layer!r} meets NaN or infinite values on the calibration data. Nothing was pruned."
            )
        diagonal = (inputs := self.inputs).diagonal(dim1=1, dim2=2)
        strength = DAMPING + SCARCITY_DAMPING * min(diagonal.shape[1] / self.rows, 2) ** 2
        damping = strength * (diagonal + 0.1 * diagonal.mean()) + 1e-12
        # Over millions of nearly equal rows, rounding can outgrow that, and leave a negative eigenvalue.
        # Scarce rows get a hundred times the damping, so their matrix is spared this check, which is cubic.
        while self.rows > diagonal.shape[1] and damped_factor(inputs, damping / 2)[1].any():
            damping = damping * 4
        return inputs, damping


def damped_factor(matrices: Tensor, damping: Tensor) -> tuple[Tensor, Tensor]:
    """The Cholesky factors with `damping` on the diagonal, and which of them failed. This makes only one copy."""
    factor = matrices.clone(memory_format=torch.contiguous_format).mT  # LAPACK works in place on this layout
    factor.diagonal(dim1=1, dim2=2).add_(damping)
    return torch.linalg.cholesky_ex(factor, out=(factor, damping.new_empty(len(factor), dtype=torch.int32)))


def _strip_shapes(count: int) -> list[tuple[int, int]]:
    height = math.ceil(count / math.ceil(count / STRIP))
    return [(min(height, count - start), count - start) for start in range(0, count, height)]


def gram_bytes(layer: Layer) -> int:
    return 4 * layer.groups * sum(map(math.prod, _strip_shapes(inputs_of(layer) + 1)))


def most_precise(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
