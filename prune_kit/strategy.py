"""What `Pruner` needs from a granularity."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from prune_kit.calibration.batches import Batches
from prune_kit.criteria import Criterion, Taylor
from prune_kit.cuts import Cuts
from prune_kit.layers import Layer


@dataclass(frozen=True)
class Evidence:
    """All that one event may score by. `weights` and `l1` follow the strategy's `layers`."""

    criterion: Criterion
    tensors: Mapping[str, Tensor]
    weights: Sequence[Tensor]
    l1: Tensor | None
    taylor: Taylor
    seed: int
    calibration: Batches | None

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed % 2**63)


class Strategy(Protocol):
    layers: list[Layer]
    scores_pairs: bool  # whether it starts from the op's (K,C) sums
    masked: list[str]  # the tensor that each mask is for

    def reduce(self, values: Sequence[Tensor]) -> Tensor:
        """Signed sums of per-weight values, at this granularity."""
        ...

    def select(self, progress: float, evidence: Evidence) -> None:
        """Switch more off. Nothing changes if this raises."""
        ...

    def masks(self, device: torch.device) -> list[Tensor]:
        """Keep-masks. They are the same objects until the device changes, and `select` updates them in place."""
        ...

    def cuts(self) -> Cuts: ...

    def totals(self) -> dict[str, Any]:
        """ "sparsity", and "dense", "kept" and "minimum" for "macs" and "params"."""
        ...

    def details(self) -> dict[str, Any]:
        """ "groups", "layers" and "protected"."""
        ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
