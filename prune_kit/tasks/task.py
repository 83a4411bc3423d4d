"""What every task offers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from prune_kit.tasks.answer import Answer
from prune_kit.tasks.augmentation import Augmentation
from prune_kit.tasks.evidence import Evidence
from prune_kit.tasks.view import ClassNames, View, numbers

TASKS: dict[str, type[Task]] = {}


class Task(ABC):
    """What one output means. A subclass with a `name` is a value of the option `task`.

    In the methods, `ours` is what `read` gave for the pruned model, and `wanted` what it gave for the dense one.
    """

    name: ClassVar[str] = ""
    order: ClassVar[int] = 0
    """Tasks with a lower number get to claim an output first."""
    least: ClassVar[Mapping[str, float]] = {}
    """The value of each metric under which a cut has changed the model a lot."""
    augmentation = Augmentation.CROPS
    scores_own_picks = False
    """Whether the metric needs the rows that the pruned model picks itself, where the loss takes the dense model's."""
    metric_decides = False
    """Whether a lower loss can hide a worse metric. The last choice between models then goes by the metric."""
    reason: str | None = None
    """Why the task was inferred, or None if the user gave it."""
    unit = 1.0
    """The loss times this is in the output's own units, or in nats, like a training loss."""

    def __init_subclass__(cls) -> None:
        if vars(cls).get("name"):
            TASKS[cls.name] = cls

    def __init__(self, evidence: Evidence) -> None:
        """Raises ValueError, with what the task needs, if the output can't mean this."""
        self.output = evidence.name
        self.claims = {evidence.name}
        """All the outputs that this task stands for."""

    @classmethod
    @abstractmethod
    def reason_for(cls, evidence: Evidence) -> str | None:
        """Why the output is of this task, or None if nothing says that it is."""

    @abstractmethod
    def read(self, answer: Answer) -> Any:
        """The positions that count, in the form that the other methods take."""

    def pair_up(self, ours: Any, wanted: Any) -> bool:
        return ours.shape == wanted.shape and wanted.numel() > 0

    @abstractmethod
    def residuals(self, ours: Any, wanted: Any) -> Sequence[Tensor]:
        """Errors whose sum of squares is the loss, at least where they are small. Scoring follows their gradient."""

    def loss(self, ours: Any, wanted: Any) -> Tensor:
        """The mean over the batch."""
        return torch.stack([part.square().sum() for part in self.residuals(ours, wanted)]).sum()

    def probe(self, ours: Any, wanted: Any, generator: torch.Generator) -> Tensor:
        """A random number that a small change of the output moves, on average, by the root of that change's loss."""
        parts = self.residuals(ours, wanted)
        noises = [torch.randn(part.shape, generator=generator, device=generator.device) for part in parts]
        return torch.stack([(part * noise.to(part.device)).sum() for part, noise in zip(parts, noises)]).sum()

    def squared_error(self, ours: Any, wanted: Any) -> Tensor:
        """The mean squared error, over the variance of what is wanted."""
        return (ours - wanted).square().mean() / wanted.var(correction=0).clamp_min(1e-12)

    def classes_given(self, wanted: Any) -> Tensor | None:
        """For a task with classes, which of them the dense model gave to some sample."""
        return None

    @abstractmethod
    def tally(self, ours: Any, wanted: Any) -> Any:
        """The little that `metrics` needs to know of one batch."""

    @abstractmethod
    def metrics(self, tallies: Sequence[Any]) -> dict[str, float]:
        """They need no labels. The first is the one to go by: 1 for the dense model, and lower for a worse one."""

    @abstractmethod
    def describe(self, metrics: Mapping[str, float]) -> str:
        """A clause for the user."""

    def state_dict(self) -> dict[str, Any]:
        """What the loss took from the values of the first batches. A resumed run begins with other batches."""
        return {"unit": self.unit}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.unit = state["unit"]

    def view(self, answer: Answer, name: ClassNames) -> View:
        """How a page shows the answer to a call with one sample."""
        return numbers(answer.tensors[self.output])

    def value(self, metrics: Mapping[str, float]) -> float:
        """The one number to go by."""
        return next(iter(metrics.values()))

    def margin(self, value: float, samples: int) -> float:
        """How far the first metric may be off, at about 95%, if a sample's error varies by as much as its mean."""
        return 2 * abs(1 - value) / math.sqrt(samples)
