"""A class for each token, as in tagging and language models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from prune_kit.tasks.answer import Answer
from prune_kit.tasks.evidence import Evidence
from prune_kit.tasks.logits import Logits, class_axis, divergences, mean_of, reason_for_logits
from prune_kit.tasks.view import ClassNames, View


class Tokens(Logits):
    name, order = "tokens", 2
    least: ClassVar = {"agreement": 0.7}  # even a sound language model often has several likely tokens

    def __init__(self, evidence: Evidence) -> None:
        if evidence.first.ndim < 2:
            raise ValueError("needs logits of [samples, tokens, classes]")
        super().__init__(evidence)

    @classmethod
    def reason_for(cls, evidence: Evidence) -> str | None:
        if evidence.first.ndim != 3 or class_axis(evidence) == 1 or evidence.is_bare_map:
            return None
        if evidence.is_from_layer and evidence.spans_vocabulary:
            return "it has a value for each token of the vocabulary"
        return reason_for_logits(evidence, is_head=False)

    def tally(self, ours: Tensor, wanted: Tensor) -> Tensor:
        same = (self.decided(ours) == self.decided(wanted)).view(len(ours), -1).all(1)
        return torch.stack([same, divergences(ours, wanted, independent=self.independent)]).cpu()

    def metrics(self, tallies: Sequence[Tensor]) -> dict[str, float]:
        same, divergence = zip(*tallies)
        return {"agreement": mean_of(same), "kl": max(mean_of(divergence), 0.0)}

    def view(self, answer: Answer, name: ClassNames) -> View:
        logits = self.read(answer)
        labels = logits.argmax(1) if logits.shape[1] > 1 else self.decided(logits)[:, 0]
        return View(tokens=[name(label) for label in labels.tolist()])

    def describe(self, metrics: Mapping[str, float]) -> str:
        return (
            f"{metrics['agreement']:.1%} of the positions keep the dense model's top token, "
            f"with a KL divergence of {metrics['kl']:.3g} for each"
        )
