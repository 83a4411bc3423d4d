"""What one event may score by."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prune_kit.calibration.batches import Batches
from prune_kit.importance.taylor import TaylorSums


@dataclass(frozen=True)
class ScoringInputs:
    """`weights` and `l1`, the op's flat (K, C) sums, follow the strategy's `layers`."""

    tensors: Callable[[], Mapping[str, Tensor]]
    weights: Sequence[Tensor]
    l1: Tensor | None
    taylor: TaylorSums
    seed: int
    calibration: Batches | None

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed % 2**63)
