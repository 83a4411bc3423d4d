"""A class for each sample, or several labels, or one logit."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_f1_score

from prune_kit.tasks.augmentation import Augmentation
from prune_kit.tasks.evidence import Evidence
from prune_kit.tasks.logits import BY_ITS_LAYERS, Logits, mean_of, reason_for_logits

# The temperature and a little squared error both make the less likely classes count, which one sample seldom shows.
TEMPERATURE, SQUARED_WEIGHT = 2.0, 0.1


class Classification(Logits):
    name, order = "classification", 2
    least: ClassVar = {"agreement": 0.8, "explained variance": 0.9}
    augmentation = Augmentation.MIXED_CROPS

    @classmethod
    def reason_for(cls, evidence: Evidence) -> str | None:
        if sum(size > 1 for size in evidence.first.shape[1:]) > 1 or evidence.first.shape[2:].numel() > 1:
            return None
        sums_up_positions = any(len(value.shape) > 2 or not value.is_float for value in evidence.tape.inputs)
        return reason_for_logits(evidence, is_head=evidence.is_from_layer and sums_up_positions)

    def loss(self, ours: Tensor, wanted: Tensor) -> Tensor:
        divergence = super().loss(ours / TEMPERATURE, wanted / TEMPERATURE)
        return TEMPERATURE**2 * divergence + self._squared_term(ours, wanted).square().sum()

    def residuals(self, ours: Tensor, wanted: Tensor) -> Sequence[Tensor]:
        (divergence,) = super().residuals(ours / TEMPERATURE, wanted / TEMPERATURE)
        return [TEMPERATURE * divergence, self._squared_term(ours, wanted)]

    def _squared_term(self, ours: Tensor, wanted: Tensor) -> Tensor:
        """A spread below 1, as an untrained model has, counts as 1: the gradient would otherwise be huge."""
        errors, spread = self._errors_and_spread(ours, wanted)
        return errors * (SQUARED_WEIGHT / errors.numel() / spread.clamp_min(1)).sqrt()

    def classes_given(self, wanted: Tensor) -> Tensor:
        if self.independent:
            return self.decided(wanted).any(0)
        return torch.bincount(self.decided(wanted), minlength=wanted.shape[1]) > 0

    def tally(self, ours: Tensor, wanted: Tensor) -> Tensor:
        return torch.stack([ours, wanted]).cpu()

    def metrics(self, tallies: Sequence[Tensor]) -> dict[str, float]:
        ours, wanted = (torch.cat([self.decided(tally[side]).flatten() for tally in tallies]) for side in (0, 1))
        if self.independent and self.classes > 1:  # most labels are absent, so plain agreement would always be high
            return {"agreement": float(binary_f1_score(ours, wanted, zero_division=1))}
        metrics = {"agreement": mean_of([ours == wanted])}
        if self.reason == BY_ITS_LAYERS and len(wanted) > 1 and len(wanted.unique()) == 1:
            # This may be a regressor whose largest output never changes, and then any cut would agree.
            ours, wanted = torch.cat(list(tallies), 1).double()
            errors, variance = (ours - wanted).square().mean(), wanted.var(0, correction=0).mean()
            metrics["explained variance"] = max(1 - float(errors / variance.clamp_min(1e-30)), 0.0)
        return metrics

    def value(self, metrics: Mapping[str, float]) -> float:
        return min(metrics.values())

    def describe(self, metrics: Mapping[str, float]) -> str:
        if self.independent and self.classes > 1:
            return f"the labels have an F1 of {metrics['agreement']:.1%} against the dense model's"
        if self.independent:
            return f"{metrics['agreement']:.1%} of the labels agree with the dense model's"
        text = f"{metrics['agreement']:.1%} keep the dense model's top class"
        if "explained variance" not in metrics:
            return text
        return (
            f"{text}, but that is always the same one, and {metrics['explained variance']:.1%} of the variance is kept"
        )

    def margin(self, value: float, samples: int) -> float:
        """That of a count. Even where all agree, up to 3 in that many samples might not."""
        return min(1.0, max(2 * math.sqrt(value * (1 - value) / samples), 3 / samples))
