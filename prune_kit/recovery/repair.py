"""From a choice of what to cut to the weights that best make up for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from prune_kit.model.copying import scratch_copy
from prune_kit.model.layers import Layer
from prune_kit.model.modes import full_precision
from prune_kit.model.naming import named_tensors
from prune_kit.ops.masking import apply_masks_
from prune_kit.recovery.batches import Batches
from prune_kit.recovery.budget import default_steps
from prune_kit.recovery.compensation import compensate
from prune_kit.recovery.distillation import Distillation, image_readers
from prune_kit.recovery.drift import Drift, Judge
from prune_kit.recovery.head import HeadScale
from prune_kit.recovery.norms import update_norms
from prune_kit.recovery.refit import refit
from prune_kit.surgery.masks import rescale_magnitudes
from prune_kit.surgery.plan import Plan

REFIT_MACS, FEWEST_REFITTED = 1e11, 256
# Fitting a layer to disturbed inputs weakens whatever the calibration data seldom shows, such as its missing classes.
# Held-out data shows only part of that harm, so that fit must win clearly.
CLEAR_GAIN = 0.85


@dataclass(frozen=True)
class Cut:
    """The keep-`masks` by tensor, the edits that take effect at once, and the `removal` of masked modules."""

    masks: Sequence[tuple[str, Tensor]] = ()
    resizing: Plan = field(default_factory=Plan)
    removal: Plan = field(default_factory=Plan)


@dataclass(frozen=True)
class Repaired:
    """`model` is a masked float32 copy, with the cut's edits applied."""

    cut: Cut
    model: nn.Module
    drift: Drift | None

    @property
    def loss(self) -> float:
        return self.drift.loss if self.drift else 0.0


class Repair:
    """`layers` may be refitted, and all tensors but the `frozen` trained, for `steps` or by default what is cheap."""

    def __init__(self, batches: Batches, layers: Sequence[Layer], frozen: Collection[str], steps: int | None) -> None:
        self.batches, self._layers, self._frozen = batches, layers, frozen
        self.steps = default_steps(batches) if steps is None else steps
        self.judge, self._refit_may_help = Judge(batches), True

    def refitted(self, cut: Cut, *, quickly: bool = False) -> Repaired:
        """Each layer makes up for what it has lost, and also for the layers before it if that holds up."""
        model = scratch_copy(self.batches.reference)
        if all(mask.all() for _, mask in cut.masks):
            return self._finished(cut, model)
        tensors = named_tensors(model)
        rescale_magnitudes(tensors, self._layers, cut.masks)
        apply_masks_([tensors[name] for name, _ in cut.masks], [mask for _, mask in cut.masks])
        with full_precision(self.batches.device):
            compensate(self.batches, model, self._layers, cut.masks)
        if quickly or not self._refit_may_help:
            return self._finished(cut, model)
        dense, chained = self.batches.reference, scratch_copy(model)
        if cut.resizing.edits:  # a layer can be fitted only to an output of its own size
            cut.resizing.apply(dense := scratch_copy(dense))
            cut.resizing.apply(chained)
        few = self.batches.limited(self.batches.affordable(REFIT_MACS, FEWEST_REFITTED))
        with full_precision(self.batches.device):
            refit(few, dense, chained, self._layers, cut.masks)
        alone, together = self._finished(cut, model), self._finished(cut, chained)
        self._refit_may_help = together.loss <= alone.loss / CLEAR_GAIN
        return together if together.loss <= CLEAR_GAIN * alone.loss else alone

    def _finished(self, cut: Cut, model: nn.Module) -> Repaired:
        (cut.resizing + cut.removal).apply(model)
        if cut.resizing.edits:
            with full_precision(self.batches.device):
                self._head.fit(model)
        return Repaired(cut, model, self.judge(model))

    @cached_property
    def _head(self) -> HeadScale:
        return HeadScale(self.batches, self._frozen)

    def recovered(self, start: Repaired, steps: int, *, tune: bool = True) -> Repaired:
        if not steps:
            return start
        start = replace(start, model=scratch_copy(start.model))
        with full_precision(self.batches.device):
            hasty = image_readers(self.batches, start.cut.resizing)
            distillation = Distillation(self.batches, start.model, start.cut.masks, self._frozen, hasty, self.judge)
            distillation.run(steps, tune=tune)
        return replace(start, drift=self.judge(start.model))

    def __call__(self, cut: Cut) -> Repaired:
        return self.recovered(self.refitted(cut), self.steps)

    def changes(self, result: Repaired) -> dict[str, Tensor]:
        """New values, by name, for the tensors that differ from the dense model's."""
        with full_precision(self.batches.device):
            update_norms(self.batches.brief, result.model)
        before, after = named_tensors(self.batches.reference), named_tensors(result.model)
        return {name: values for name, values in after.items() if not torch.equal(values, before[name])}
