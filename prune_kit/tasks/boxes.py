"""Boxes, and the mean average precision of one model's against another's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_average_precision

CONFIDENT = 0.5  # the dense model's detections from this score on stand in for labels
MOST_DETECTIONS = 100
OVERLAPS = torch.linspace(0.5, 0.95, 10)  # COCO's


class Detections(NamedTuple):
    """One image's. Boxes are (left, top, right, bottom)."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    masks: Tensor | None = None
    """[detections, pixels] of bool, for a model that segments each object."""

    def best(self, count: int = MOST_DETECTIONS) -> Detections:
        order = self.scores.argsort(descending=True, stable=True)[:count]
        return Detections(*(part.detach()[order].cpu() for part in self if part is not None))

    def where(self, chosen: Tensor) -> Detections:
        return Detections(*(part[chosen] for part in self if part is not None))

    def without_duplicates(self) -> Detections:
        """Those that no better box of their class overlaps by more than a half."""
        best = self.best(10 * MOST_DETECTIONS)
        return best.where(~(overlaps(best, best) > 0.5).triu(1).any(0))


def corners(centred: Tensor) -> Tensor:
    """From (centre x, centre y, width, height)."""
    centres, sizes = centred.split(2, -1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def box_errors(ours: Tensor, wanted: Tensor) -> Tensor:
    """How far each edge has moved, as a fraction of the box's size. One that moved by far more counts for about 1."""
    sizes = (wanted[..., 2:] - wanted[..., :2]).abs()
    sizes = sizes + 0.05 * sizes.mean() + 1e-12  # a sliver would otherwise outweigh all other boxes
    errors = (ours - wanted) / torch.cat([sizes, sizes], -1)
    return errors * (1 + errors.square()).rsqrt()


def overlaps(ours: Detections, theirs: Detections) -> Tensor:
    """The IoU of each pair, or 0 where their classes differ. It is that of their masks, where they have any."""
    one, other = ours.boxes[:, None], theirs.boxes[None]
    shared = (one[..., 2:].minimum(other[..., 2:]) - one[..., :2].maximum(other[..., :2])).clamp_min(0).prod(-1)
    union = sum((boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (one, other)) - shared
    is_same = (one == other).all(-1)  # also for a box with no area
    found = (shared / union.clamp_min(1e-12)).masked_fill(is_same, 1)
    if ours.masks is not None and theirs.masks is not None:
        shared = ours.masks.float() @ theirs.masks.float().T
        union = ours.masks.sum(1)[:, None] + theirs.masks.sum(1) - shared
        found = found.where(union == 0, shared / union)
    return found * (ours.labels[:, None] == theirs.labels)


def _hits(ours: Detections, true: Detections) -> Tensor:
    """[overlaps, detections]: whether each finds a true box that no better one has found."""
    pairs = overlaps(ours, true)
    hits = torch.zeros(len(OVERLAPS), len(pairs), dtype=torch.bool)
    taken = torch.zeros(len(OVERLAPS), len(true.boxes), dtype=torch.bool)
    for row in (pairs >= OVERLAPS[0]).any(1).nonzero()[:, 0].tolist():
        overlap, found = pairs[row].expand_as(taken).masked_fill(taken, 0).max(1)
        hits[:, row] = overlap >= OVERLAPS
        taken[hits[:, row], found[hits[:, row]]] = True
    return hits


def mean_average_precision(ours: Sequence[Detections], dense: Sequence[Detections]) -> tuple[float, float]:
    """The mAP with the dense model's confident boxes for labels, and the fraction of those found at an IoU of 0.5.

    torchmetrics' own mAP needs pycocotools and torchvision, which no other part of a cut does.
    """
    top = max((float(image.scores.max()) for image in dense if len(image.scores)), default=0.0)
    threshold = CONFIDENT if top >= CONFIDENT else CONFIDENT * top  # a model that is sure of nothing has its best boxes
    true = [image.where(image.scores >= threshold) for image in dense]
    hits = torch.cat(list(map(_hits, ours, true)), 1)
    scores, labels = torch.cat([image.scores for image in ours]), torch.cat([image.labels for image in ours])
    classes, counts = torch.cat([image.labels for image in true]).unique(return_counts=True)
    if not len(classes):
        return (float(not (scores >= CONFIDENT).any()),) * 2
    precisions = [
        binary_average_precision(scores[labels == label], found.long(), validate_args=False) * found.sum() / count
        for label, count in zip(classes, counts)
        for found in hits[:, labels == label]
        if found.any()
    ]
    kept = hits[0][scores >= threshold].sum() / counts.sum()
    return float(sum(precisions)) / len(classes) / len(OVERLAPS), float(kept)
