"""The three forms in which detectors answer: a set of queries, a grid of anchors, and a list after NMS."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from prune_kit.tasks.answer import Answer
from prune_kit.tasks.boxes import Detections, box_errors, corners
from prune_kit.tasks.evidence import Evidence

MASK_SIDE = 128  # each object's mask has the image's size, so only every few pixels are kept to compare


class Scores(NamedTuple):
    """Logits, with the classes along axis 1. Under a softmax, one class is the background."""

    logits: Tensor
    independent: bool

    def confidence(self) -> Tensor:
        """The chance that each row is an object."""
        if self.independent:
            return self.logits.amax(1).sigmoid()
        chances = self.logits.softmax(1)
        return 1 - chances[:, chances.sum(0).argmax()]


class Raw(NamedTuple):
    """A batch's scores before any are dropped, its boxes as [rows, 4], and the confidence in each box."""

    scores: list[Scores]
    boxes: Tensor
    confidence: Tensor
    images: list[Detections]
    """Each image's own rows."""


class Form(ABC):
    claims: set[str]
    reason: str

    @abstractmethod
    def read(self, answer: Answer) -> Raw: ...

    def aligned(self, ours: Raw, wanted: Raw) -> Raw:
        """With each row where its counterpart is."""
        return ours

    def final(self, image: Detections) -> Detections:
        return image.best()


class Queries(Form):
    """Logits of [samples, queries, classes], and centred boxes of [samples, queries, 4], in any order."""

    reason = "it has logits and a box for each query"

    def __init__(self, evidence: Evidence, logits: str, boxes: str) -> None:
        self._logits, self._boxes, self.claims = logits, boxes, {logits, boxes}
        values = evidence.answers[0].tensors[logits]
        # Without a background class, nearly all logits lie far below 0, the last one's too.
        self._independent = bool(values.mean() < -1 and (values.argmax(2) == values.shape[2] - 1).float().mean() < 0.5)

    @classmethod
    def find(cls, evidence: Evidence) -> Form | None:
        tensors, shape = evidence.answers[0].tensors, evidence.first.shape
        steps = {name: value.step for name, value in evidence.values.items() if value}
        # A model with several heads makes each head's boxes beside its logits.
        for name in sorted(tensors, key=lambda name: abs(steps.get(name, 0) - steps.get(evidence.name, 0))):
            boxes = tensors[name]
            if len(shape) == 3 and name != evidence.name and boxes.shape == (*shape[:2], 4):
                is_relative = boxes.is_floating_point() and bool(((boxes >= 0) & (boxes <= 1)).all())
                if is_relative and (evidence.first.min() < 0 or evidence.key.endswith("logits")):
                    return cls(evidence, evidence.name, name)
        return None

    def read(self, answer: Answer) -> Raw:
        logits, boxes = answer.tensors[self._logits].float(), corners(answer.tensors[self._boxes].float())
        chances = logits.sigmoid() if self._independent else logits.softmax(2)[..., :-1]
        scores, labels = chances.max(2)
        images = list(map(Detections, boxes, scores, labels))
        return Raw([Scores(logits.flatten(0, 1), self._independent)], boxes.flatten(0, 1), scores.flatten(), images)

    def aligned(self, ours: Raw, wanted: Raw) -> Raw:
        """Each query gets the partner with which the loss is least."""
        with torch.no_grad():
            mine, theirs = (raw.scores[0].logits.unflatten(0, (len(raw.images), -1)) for raw in (ours, wanted))
            if self._independent:
                costs = torch.nn.functional.softplus(mine).sum(2)[:, None] - theirs.sigmoid() @ mine.mT
            else:
                costs = -theirs.softmax(2) @ mine.log_softmax(2).mT
            boxes, true = (raw.boxes.view(len(costs), -1, 4) for raw in (ours, wanted))
            errors = box_errors(boxes[:, None], true[:, :, None]).square().sum(3)
            costs += errors * wanted.confidence.view(len(costs), -1, 1)
            costs -= 1e-5 * torch.eye(costs.shape[1], device=costs.device)  # among equals, a query stays where it is
            partners = [linear_sum_assignment(image)[1] for image in costs.nan_to_num(0, 0, 0).cpu().numpy()]
        order = torch.cat([torch.from_numpy(own) + place * len(own) for place, own in enumerate(partners)])
        order = order.to(ours.boxes.device)
        return ours._replace(scores=[Scores(ours.scores[0].logits[order], self._independent)], boxes=ours.boxes[order])


class Anchors(Form):
    """One tensor that has, for each anchor, a centred box in pixels and then the chance of each class."""

    reason = "it has a box in pixels and chances for each anchor"

    def __init__(self, name: str, axis: int) -> None:
        self._name, self._axis, self.claims = name, axis, {name}

    @classmethod
    def find(cls, evidence: Evidence) -> Form | None:
        if evidence.first.ndim != 3 or not any(step.name == "sigmoid" for step in evidence.since_last_layers()):
            return None
        for axis in (1, 2):
            rows = evidence.first.movedim(axis, -1)
            if rows.shape[2] > 4 and rows[..., :4].mean() > 1 and 0 <= rows[..., 4:].min() <= rows[..., 4:].max() <= 1:
                return cls(evidence.name, axis)
        return None

    def read(self, answer: Answer) -> Raw:
        rows = answer.tensors[self._name].float().movedim(self._axis, -1)
        boxes, chances = corners(rows[..., :4]), rows[..., 4:]
        scores, labels = chances.max(2)
        if self._axis == 2 and chances.shape[2] > 1:  # in this layout, the first chance is that of any object
            scores, labels = (chances[..., :1] * chances[..., 1:]).max(2)
        logits = Scores(chances.flatten(0, 1).logit(1e-7), True)
        return Raw([logits], boxes.flatten(0, 1), scores.flatten(), list(map(Detections, boxes, scores, labels)))

    def final(self, image: Detections) -> Detections:
        return image.without_duplicates().best()


class Listed(Form):
    """Detections after top-k or NMS: "boxes", "scores" and "labels", or rows of those six numbers, for each image."""

    reason = "it has boxes, scores and labels"

    def __init__(self, evidence: Evidence) -> None:
        # Beside one tensor of rows there may be other outputs. A list for each image is all that a detector returns.
        self._name = evidence.name if evidence.first.ndim == 3 and evidence.key != "boxes" else None
        self.claims = {self._name} if self._name else set(evidence.values)

    @classmethod
    def find(cls, evidence: Evidence) -> Form | None:
        rows, names = evidence.first, evidence.answers[0].tensors
        if evidence.key == "boxes" and evidence.name.removesuffix("boxes") + "scores" in names:
            return cls(evidence) if rows.shape[-1:] == (4,) else None
        if rows.shape[-1:] == (6,) and rows.ndim in (2, 3) and evidence.is_picked:
            is_scored = (rows[..., 5] == rows[..., 5].round()).all() and (rows[..., 4] - 0.5).abs().le(0.5).all()
            return cls(evidence) if is_scored else None
        return None

    def read(self, answer: Answer) -> Raw:
        images = list(_images_in(answer.tensors[self._name] if self._name else answer.output))
        scores = [
            Scores(
                torch.cat([part.reshape(-1, 1) if kind == "sigmoid" else part for _, part in own]), kind == "sigmoid"
            )
            for parts in answer.raw_scores.values()
            for kind in ("sigmoid", "softmax")
            if (own := [(op, part.float()) for op, part in parts if op == kind])
        ]
        boxes, confidence = torch.cat([image.boxes for image in images]), torch.cat([image.scores for image in images])
        return Raw(scores or [Scores(confidence[:, None].logit(1e-7), True)], boxes, confidence, images)


def _images_in(value: Any) -> Iterator[Detections]:
    if isinstance(value, Mapping) and "boxes" in value:
        scores = value["scores"].float()
        parts = value["boxes"].float(), scores, value.get("labels", torch.zeros_like(scores)).long()
        yield from map(Detections, *parts) if scores.ndim > 1 else [Detections(*parts, _masks_in(value))]
    elif isinstance(value, Tensor) and value.shape[-1:] == (6,):
        for rows in value.float() if value.ndim == 3 else [value.float()]:
            yield Detections(rows[:, :4], rows[:, 4], rows[:, 5].long())
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _images_in(part)


def _masks_in(image: Mapping[str, Any]) -> Tensor | None:
    masks = image.get("masks")
    if not (isinstance(masks, Tensor) and masks.ndim > 2 and len(masks) == len(image["scores"])):
        return None
    stride = math.ceil(max(masks.shape[-2:]) / MASK_SIDE)
    return (masks[..., ::stride, ::stride] > 0.5).flatten(1)


def form_of(evidence: Evidence) -> Form | None:
    return next(filter(None, (kind.find(evidence) for kind in (Listed, Queries, Anchors))), None)
