"""The last layer, which gives a classifier's scores."""

from __future__ import annotations

import math
from collections.abc import Collection

import torch
from torch import nn

from prune_kit.calibration.batches import Batches
from prune_kit.model.naming import is_within, named_tensors
from prune_kit.tasks.classification import Classification

FEWEST_SAMPLES_PER_INPUT = 4
SCALES = [2 ** (step / 16) for step in sorted(range(-32, 17), key=abs)]


def starved_head(batches: Batches) -> list[str]:
    """Its tensors, if it has so few samples that training would teach it only the classes that it is shown."""
    tensors, samples = named_tensors(batches.reference), batches.samples + batches.reader.samples_left
    for step in reversed(batches.tape.steps):
        if weights := [tensors[name] for name in step.stored if tensors[name].ndim > 1]:
            rows = samples * math.prod(step.outputs[0].shape[1:]) / len(weights[0])
            return step.stored if rows < FEWEST_SAMPLES_PER_INPUT * weights[0][0].numel() else []
    return []


class HeadScale:
    """A pooling over fewer positions makes a classifier surer of itself.

    That changes no answer, but it can triple the loss, and would hide what else a smaller image has done.
    """

    def __init__(self, batches: Batches, frozen: Collection[str]) -> None:
        tape, self._names = batches.tape, list[str]()
        scores = next(iter(tape.outputs), None)
        if scores and scores.step >= 0 and (step := tape.steps[scores.step]).name == "linear":
            free = [name for name in step.stored if name not in frozen and not is_within(name, batches.outside)]
            if len(step.reads) == 1 and free == step.stored and all(len(tape.users[name]) == 1 for name in free):
                self._names = free
        self._task = next(iter(batches.objective.tasks), None)
        if not isinstance(self._task, Classification) or self._task.independent:
            self._names = []
        self._call = batches.objective.observed(batches.fitted[0])
        self._wanted = self._call.run(batches.reference).values[0] if self._names else None

    def fit(self, model: nn.Module) -> None:
        """Spread each sample's logits about their mean by the one factor that suits the dense model's best."""
        if self._task is None or self._wanted is None:
            return
        ours, tensors = self._call.run(model).values[0], named_tensors(model)
        losses = torch.stack([self._task.loss(ours.mean(1, True).lerp(ours, scale), self._wanted) for scale in SCALES])
        if (scale := SCALES[int(losses.nan_to_num(math.inf).argmin())]) != 1:
            for tensor in (tensors[name] for name in self._names):
                tensor.data = tensor.mean(0, keepdim=True).lerp(tensor, scale)  # its memory may be the dense model's
