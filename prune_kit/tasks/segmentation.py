"""A class for each pixel, or for each step of a signal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_stat_scores, multilabel_stat_scores

from prune_kit.tasks.answer import Answer
from prune_kit.tasks.evidence import Evidence
from prune_kit.tasks.logits import FEWEST_CLASSES_OF_A_HEAD, Logits, class_axis, reason_for_logits
from prune_kit.tasks.regression import input_gain
from prune_kit.tasks.view import ClassNames, View

MASK_KEYS = ("out", "aux", "mask", "masks")  # the first two are torchvision's
RARE = 1e-3  # a class with a smaller fraction of the pixels gains no further weight


class Segmentation(Logits):
    """`read` gives [samples, classes, positions]."""

    name, order = "segmentation", 3
    least: ClassVar = {"mIoU": 0.7}

    def __init__(self, evidence: Evidence) -> None:
        if evidence.first.ndim < 3:
            raise ValueError("needs logits of [samples, classes, height, width]")
        super().__init__(evidence)
        self._is_bare = evidence.is_bare_map
        self._axis = self._axis if evidence.maker.endswith("softmax") else 1

    @classmethod
    def reason_for(cls, evidence: Evidence) -> str | None:
        if evidence.is_bare_map:
            return reason_for_logits(evidence, is_head=False)
        if evidence.first.ndim < 3 or (evidence.first.ndim == 3 and class_axis(evidence) != 1):
            return None
        if input_gain(evidence):
            return None
        is_head = evidence.is_from_layer and evidence.first.ndim > 3
        if is_head and evidence.key in MASK_KEYS and evidence.first.shape[1] > 1:
            return f"it is a map called {evidence.key}"
        if not (evidence.is_from_layer or evidence.maker.endswith(("softmax", "sigmoid")) or evidence.key == "logits"):
            return None  # a backbone's features
        # Pixels, depths and flows have few channels, and heat maps have hardly any negative values.
        images, values = evidence.answers[0].images, evidence.first
        is_full_size = is_head and images is not None and images.shape[2:] == values.shape[2:]
        if (
            is_full_size
            and values.shape[1] >= FEWEST_CLASSES_OF_A_HEAD
            and values.clamp_max(0).norm() > values.norm() / 4
        ):
            return "it has many signed values for each pixel of the image"
        return reason_for_logits(evidence, is_head=is_head)

    def read(self, answer: Answer) -> Tensor:
        logits = self._logits(answer)
        if logits.ndim == 3 and answer.padding.mask(logits.shape[::2]) is not None:  # all real steps, as one signal
            return answer.padding.without(logits.mT).T[None]
        return logits.flatten(2)

    def _logits(self, answer: Answer) -> Tensor:
        values = answer.tensors[self.output]
        return self._as_logits(values[:, None] if self._is_bare else values.movedim(self._axis, 1))

    def weights(self, wanted: Tensor) -> Tensor:
        """A pixel counts by one over the root of its class's area, since the mIoU gives each class the same say."""
        classes = self.decided(wanted).amax(1) if self.independent else self.decided(wanted)
        areas = wanted.new_zeros(max(wanted.shape[1], 2))
        areas.index_add_(0, sample := classes.flatten()[:: 1 + classes.numel() // 2**16], areas.new_ones(len(sample)))
        weights = (areas / len(sample)).clamp_min(RARE).rsqrt()[classes]
        return weights / weights.sum()

    def tally(self, ours: Tensor, wanted: Tensor) -> Tensor:
        """For each class: true positives, false positives, true negatives, false negatives and their support."""
        ours, theirs, classes = self.decided(ours), self.decided(wanted), wanted.shape[1]
        if self.independent and classes > 1:
            return multilabel_stat_scores(ours, theirs, classes, average=None, validate_args=False).cpu()
        return multiclass_stat_scores(ours, theirs, max(classes, 2), average=None, validate_args=False).cpu()

    def metrics(self, tallies: Sequence[Tensor]) -> dict[str, float]:
        right, extra, _, missed, _ = torch.stack(list(tallies)).sum(0).T
        union = right + extra + missed
        # The largest class is left out of the scale, or a background would be all that counts beside small objects.
        counted = union > RARE * (union.sum() - union.max())
        return {"mIoU": float((right[counted] / union[counted]).mean()) if counted.any() else 1.0}

    def view(self, answer: Answer, name: ClassNames) -> View:
        """A signal is drawn as a strip, and a volume by its middle slice. With sigmoids, the last class is "none"."""
        logits = self._logits(answer)[0]
        mask, none = logits.argmax(0), len(logits)
        mask = mask.where(logits.amax(0) > 0, none) if self.independent else mask
        while mask.ndim > 2:
            mask = mask[len(mask) // 2]
        areas = mask.flatten().bincount() / mask.numel()
        largest = [label for label in areas.argsort(descending=True)[:5].tolist() if areas[label] >= 0.005]
        legend = [(label, f"{'none' if label == none else name(label)} {areas[label]:.0%}") for label in largest]
        return View(mask=mask if mask.ndim == 2 else mask.expand(1 + len(mask) // 8, -1), legend=legend)

    def describe(self, metrics: Mapping[str, float]) -> str:
        return f"the masks have a mIoU of {metrics['mIoU']:.1%} against the dense model's"
