"""A vector for each sample or token, which is compared with others by its direction."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from prune_kit.tasks.answer import Answer
from prune_kit.tasks.evidence import POOLINGS, Evidence
from prune_kit.tasks.task import Task
from prune_kit.tasks.view import ClassNames, View

KEYS = re.compile("embed|pooler_output|hidden_state|features")
NARROWEST = 16  # fewer numbers than this are as likely coordinates, or a direction in space
NEIGHBOURS = 5


class Vectors(NamedTuple):
    rows: Tensor
    """One for each sample, or for each token that isn't padding."""
    pooled: Tensor
    """One for each sample."""


class Embedding(Task):
    name, order = "embedding", 4
    least: ClassVar = {"cosine": 0.9, "neighbours": 0.5}

    def __init__(self, evidence: Evidence) -> None:
        if evidence.first.ndim < 2:
            raise ValueError("needs vectors of [samples, width]")
        super().__init__(evidence)
        self._axis = evidence.channel_axis
        # Many encoders put all their vectors in a narrow cone. What tells the samples apart is the spread within it.
        directions = F.normalize(evidence.rows(self._axis))
        self.unit = max(float(directions.var(0, correction=0).sum()), 1e-3) if len(directions) > 1 else 1.0

    @classmethod
    def reason_for(cls, evidence: Evidence) -> str | None:
        if evidence.first.ndim not in (2, 3) or evidence.first.shape[-1] < 2 or evidence.is_bare_map:
            return None
        if KEYS.search(evidence.name):
            return f"it is called {evidence.name}"
        if evidence.first.shape[-1] < NARROWEST:
            return None
        if ((evidence.rows(-1).norm(dim=1) - 1).abs() < 1e-2).all():
            return "its vectors have a length of 1"
        steps = [step.name for step in evidence.since_last_layers()]
        is_pooled = evidence.first.ndim == 2 and any(name.startswith((*POOLINGS, "sum")) for name in steps)
        if not evidence.is_from_layer and (is_pooled or evidence.maker.endswith("_norm")):
            return "it is pooled or normalised features, with no head on them"
        return None

    def read(self, answer: Answer) -> Vectors:
        values = answer.tensors[self.output].float().movedim(self._axis, -1)
        if values.ndim == 2:
            return Vectors(values, values)
        owners = torch.arange(len(values), device=values.device).view(-1, *[1] * (values.ndim - 1))
        rows, owners = (answer.padding.without(one) for one in (values, owners.expand(*values.shape[:-1], 1)))
        return Vectors(rows, rows.new_zeros(len(values), rows.shape[1]).index_add(0, owners[:, 0], rows))

    def pair_up(self, ours: Vectors, wanted: Vectors) -> bool:
        return super().pair_up(ours.rows, wanted.rows)

    def residuals(self, ours: Vectors, wanted: Vectors) -> Sequence[Tensor]:
        """The first gives one minus the cosine, and also holds the length, which a dot product depends on."""
        errors = (ours.rows - wanted.rows) / wanted.rows.norm(dim=1, keepdim=True).clamp_min(1e-12)
        similarities = _similarities(ours.pooled) - _similarities(wanted.pooled)
        return [errors / (2 * len(errors) * self.unit) ** 0.5, similarities / len(similarities) / self.unit]

    def squared_error(self, ours: Vectors, wanted: Vectors) -> Tensor:
        return super().squared_error(ours.rows, wanted.rows)

    def tally(self, ours: Vectors, wanted: Vectors) -> tuple[Tensor, Tensor, Tensor]:
        return F.cosine_similarity(ours.rows, wanted.rows).cpu(), ours.pooled.cpu(), wanted.pooled.cpu()

    def metrics(self, tallies: Sequence[tuple[Tensor, Tensor, Tensor]]) -> dict[str, float]:
        cosines, ours, wanted = map(torch.cat, zip(*tallies))
        metrics = {"cosine": float(cosines.mean())}
        if count := min(NEIGHBOURS, len(wanted) // 4):
            found, true = (_similarities(one).fill_diagonal_(-2).topk(count).indices for one in (ours, wanted))
            metrics["neighbours"] = float((found[:, :, None] == true[:, None]).any(2).float().mean())
        return metrics

    def view(self, answer: Answer, name: ClassNames) -> View:
        return View(vector=self.read(answer).pooled[0])

    def describe(self, metrics: Mapping[str, float]) -> str:
        kept = f", and keep {metrics['neighbours']:.0%} of their nearest neighbours" if "neighbours" in metrics else ""
        return f"the embeddings have a cosine of {metrics['cosine']:.3f} with the dense model's{kept}"


def _similarities(vectors: Tensor) -> Tensor:
    directions = F.normalize(vectors)
    return directions @ directions.T
