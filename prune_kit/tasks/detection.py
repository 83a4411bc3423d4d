"""Boxes with a class and a score."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from prune_kit.model.nested import tensors_in
from prune_kit.tasks.answer import Answer
from prune_kit.tasks.boxes import CONFIDENT, Detections, box_errors, mean_average_precision
from prune_kit.tasks.detectors import Queries, Raw, Scores, form_of
from prune_kit.tasks.evidence import Evidence
from prune_kit.tasks.logits import divergence_residuals, divergences
from prune_kit.tasks.task import Task
from prune_kit.tasks.view import Box, ClassNames, View

Tally = tuple[list[Detections], list[Detections]]


class Detection(Task):
    """The loss is for each object that the dense model sees, so that thousands of empty anchors don't drown it."""

    name, order = "detection", 0
    least: ClassVar = {"mAP": 0.6, "mask mAP": 0.6}
    scores_own_picks = True
    metric_decides = True  # a model lowers the loss by doubting all its boxes, even as it ranks them worse

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        if (form := form_of(evidence)) is None:
            raise ValueError(
                "needs logits and relative boxes for each query, a box and chances for each anchor, "
                "or boxes, scores and labels for each image"
            )
        # Some detectors also return the maps from which they made their boxes.
        self._form, self.claims = form, form.claims | evidence.sources_of(form.claims)

    @classmethod
    def reason_for(cls, evidence: Evidence) -> str | None:
        return form.reason if (form := form_of(evidence)) else None

    def read(self, answer: Answer) -> Raw:
        return self._form.read(answer)

    def pair_up(self, ours: Raw, wanted: Raw) -> bool:
        shapes = [[raw.boxes.shape, *(scores.logits.shape for scores in raw.scores)] for raw in (ours, wanted)]
        return shapes[0] == shapes[1]

    def loss(self, ours: Raw, wanted: Raw) -> Tensor:
        ours = self._form.aligned(ours, wanted)
        total = self._box_residuals(ours, wanted).square().sum()
        for logits, theirs, objects in self._score_pairs(ours, wanted):
            total = total + divergences(logits, theirs.logits, independent=theirs.independent).sum() / objects
        return total.clamp_min(0)

    def residuals(self, ours: Raw, wanted: Raw) -> Sequence[Tensor]:
        scores = [
            divergence_residuals(logits, theirs.logits, independent=theirs.independent) / objects.sqrt()
            for logits, theirs, objects in self._score_pairs(ours, wanted)
        ]
        return [*scores, self._box_residuals(ours, wanted)]

    def _score_pairs(self, ours: Raw, wanted: Raw) -> Iterator[tuple[Tensor, Scores, Tensor]]:
        for one, other in zip(ours.scores, wanted.scores):
            if other.logits.numel():
                yield one.logits, other, other.confidence().sum().clamp_min(len(wanted.images))

    def _box_residuals(self, ours: Raw, wanted: Raw) -> Tensor:
        weights = wanted.confidence / wanted.confidence.sum().clamp_min(len(wanted.images))
        return box_errors(ours.boxes, wanted.boxes) * weights.sqrt()[:, None]

    def squared_error(self, ours: Raw, wanted: Raw) -> Tensor:
        pairs = self._score_pairs(self._form.aligned(ours, wanted), wanted)
        errors = [Task.squared_error(self, logits, theirs.logits) for logits, theirs, _ in pairs]
        return torch.stack(errors).mean() if errors else torch.zeros(())

    def tally(self, ours: Raw, wanted: Raw) -> Tally:
        return list(map(self._form.final, ours.images)), list(map(self._form.final, wanted.images))

    def metrics(self, tallies: Sequence[Tally]) -> dict[str, float]:
        ours, dense = ([image for tally in tallies for image in tally[side]] for side in (0, 1))
        precision, kept = mean_average_precision(ours, dense)
        name = "mAP" if all(image.masks is None for image in dense) else "mask mAP"
        return {name: precision} | ({"kept": kept} if any(len(image.scores) for image in dense) else {})

    def view(self, answer: Answer, name: ClassNames) -> View:
        found = self._form.final(self.read(answer).images[0])
        found, inputs = found.where(found.scores >= CONFIDENT), tensors_in((answer.call.args, answer.call.kwargs))
        size = torch.tensor(next((one.shape[-2:] for one in inputs if one.ndim > 2), (1, 1))).flip(0).repeat(2)
        edges = found.boxes if isinstance(self._form, Queries) else found.boxes / size
        rows = zip(edges.tolist(), found.labels.tolist(), found.scores.tolist())
        boxes = [Box(box, label, f"{name(label)} {score:.0%}") for box, label, score in rows]
        return View(boxes=boxes, lines=[f"Boxes with a score from {CONFIDENT}: {len(boxes)}"])

    def describe(self, metrics: Mapping[str, float]) -> str:
        if "kept" not in metrics:
            return "the dense model finds no object, so nothing can be said of the boxes"
        what, precision = ("boxes", metrics["mAP"]) if "mAP" in metrics else ("masks", metrics["mask mAP"])
        return (
            f"the {what} have a mAP of {precision:.1%} against the dense model's, "
            f"and {metrics['kept']:.0%} of its confident ones stay"
        )
