"""What the engine needs from a granularity."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.importance.criteria import Criterion
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.importance.normed import with_magnitudes
from prune_kit.model.layers import Layer
from prune_kit.recovery.repair import Cut, Repair, Repaired
from prune_kit.surgery.plan import Plan


class Strategy(ABC):
    layers: list[Layer]
    scores_pairs: bool  # whether it starts from the op's (K,C) sums
    masked: list[str]  # the tensor that each mask is for
    shrinks = False  # whether what is masked can be removed. If not, it still gets a gradient.
    trains_on = False  # whether training follows the cut, as it does in the callback

    @abstractmethod
    def reduce(self, values: Sequence[Tensor]) -> Tensor:
        """Signed sums of per-weight values, at this granularity."""

    @abstractmethod
    def select(self, progress: float, criterion: Criterion, inputs: ScoringInputs) -> None:
        """Switch more off. Nothing changes if this raises."""

    @abstractmethod
    def masks(self, device: torch.device) -> list[Tensor]:
        """Keep-masks. They are the same objects until the device changes, and `select` updates them in place."""

    @abstractmethod
    def totals(self) -> dict[str, Any]:
        """The "sparsity" and "speedup", and "dense", "kept" and "minimum" for "macs" and "params"."""

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """The "groups", the "layers" and what is "protected"."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def restorer(self) -> Callable[[], None]:
        """A function that brings back the masks as they are now."""
        return partial(self.load_state_dict, self.state_dict())

    def repaired(self, progress: float, criterion: Criterion, inputs: ScoringInputs, repair: Repair) -> Repaired:
        """`select`, and find the weights that make up for it. The caller restores the state if this raises."""
        self.select(progress, criterion, inputs)
        return repair(self.cut(repair.batches.device))

    def cut(self, device: torch.device) -> Cut:
        return Cut(list(zip(self.masked, self.masks(device))), narrowing=self.plan())

    @cached_property
    def has_weight_norm(self) -> bool:
        return any(layer.magnitude for layer in self.layers)

    def _as_computed(self, criterion: Criterion, inputs: ScoringInputs) -> ScoringInputs:
        """Gradients belong to the stored tensors, so a criterion that needs them gets those."""
        folds = self.has_weight_norm and not criterion.needs_gradients
        return with_magnitudes(inputs, self.layers) if folds else inputs

    @property
    def refitted(self) -> list[Layer]:
        """The layers whose weights a refit may change."""
        return self.layers

    def live_plan(self) -> Plan:
        """The part of `plan` that no mask can stand for, so that it takes effect before the shrink."""
        return Plan()

    def plan(self) -> Plan:
        """What turns the full-size model into the smaller one."""
        return Plan()

    @property
    def awaits_timing(self) -> bool:
        """Whether `time_ahead` has work to do."""
        return False

    def time_ahead(self, inputs: ScoringInputs) -> None:
        """Measure the device, and fix the final widths before any training."""
        raise NotImplementedError

    def forget_target(self) -> None:  # noqa: B027
        """Drop what was fixed ahead for a target that has changed."""

    def check_shrink(self, model: nn.Module) -> None:  # noqa: B027
        """Raise if the plan would not give what the masked `model` computes."""
