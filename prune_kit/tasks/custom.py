"""The user's own loss between the pruned and the dense outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from prune_kit.model.copying import map_tensors
from prune_kit.model.nested import tensors_in
from prune_kit.tasks.answer import Answer
from prune_kit.tasks.evidence import Evidence
from prune_kit.tasks.task import Task

LossFunction = Callable[[Any, Any], Tensor]
NUDGE = 0.1  # of an output's spread


class Custom(Task):
    """`function` gets the one output, or with `whole` all that the model returns."""

    def __init__(self, evidence: Evidence, function: LossFunction, *, whole: bool) -> None:
        super().__init__(evidence)
        self._function, self._whole = function, whole
        self.claims = set(evidence.values) if whole else self.claims
        first = self.read(evidence.answers[0])
        if not isinstance(loss := function(first, first), Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"must return a tensor with one number, the loss; it returned {got}")

    @classmethod
    def reason_for(cls, evidence: Evidence) -> None:
        return None

    def read(self, answer: Answer) -> Any:
        return answer.output if self._whole else answer.tensors[self.output]

    def pair_up(self, ours: Any, wanted: Any) -> bool:
        return True

    def loss(self, ours: Any, wanted: Any) -> Tensor:
        """Above what the dense model itself gets, which for a cross-entropy is not 0."""
        return (self._function(ours, wanted) - self._function(wanted, wanted)).float().squeeze()

    def residuals(self, ours: Any, wanted: Any) -> Sequence[Tensor]:
        """A function's curvature is unknown, so each error counts by its slope a little way from the dense outputs."""
        generator = torch.Generator().manual_seed(0)

        def nudged(values: Tensor) -> Tensor:
            if not values.is_floating_point():
                return values
            noise = torch.randn(values.shape, generator=generator).to(values) * NUDGE * values.std(correction=0)
            return (values + noise).requires_grad_()

        moved = map_tensors(nudged, wanted)
        parts = [each for each in zip(*map(tensors_in, (ours, wanted, moved))) if each[2].requires_grad]
        if not (loss := self._function(moved, wanted)).requires_grad:
            raise ValueError(
                "The function given as task must be differentiable in its first argument, the pruned outputs."
            )
        slopes = torch.autograd.grad(loss, [each[2] for each in parts], allow_unused=True)
        return [
            (one - other) * (slope.abs() / (NUDGE * other.std(correction=0) + 1e-12)).nan_to_num(0).sqrt()
            for (one, other, _), slope in zip(parts, slopes)
            if slope is not None
        ]

    def squared_error(self, ours: Any, wanted: Any) -> Tensor:
        one, other = next(pair for pair in zip(tensors_in(ours), tensors_in(wanted)) if pair[1].is_floating_point())
        return super().squared_error(one.float(), other.float())

    def tally(self, ours: Any, wanted: Any) -> float:
        return float(self.loss(ours, wanted))

    def metrics(self, tallies: Sequence[float]) -> dict[str, float]:
        return {"1 - loss": 1 - sum(tallies) / len(tallies)}

    def describe(self, metrics: Mapping[str, float]) -> str:
        return f"your loss is {1 - metrics['1 - loss']:.4g} above the dense model's"
