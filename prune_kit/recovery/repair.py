"""From a choice of what to cut to the weights that best make up for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from prune_kit.model.copying import scratch_copy
from prune_kit.model.layers import Layer
from prune_kit.model.modes import full_precision
from prune_kit.model.naming import named_tensors
from prune_kit.ops.masking import apply_masks_
from prune_kit.recovery.batches import Batches
from prune_kit.recovery.distillation import default_steps, distil
from prune_kit.recovery.drift import Drift, Judge
from prune_kit.recovery.norms import update_norms
from prune_kit.recovery.refit import refit
from prune_kit.surgery.plan import Plan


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
        self.judge = Judge(batches)

    def refitted(self, cut: Cut, batches: Batches | None = None) -> Repaired:
        dense = self.batches.reference
        if cut.resizing.edits:  # a layer can be fitted only to an output of its own size
            cut.resizing.apply(dense := scratch_copy(dense))
        model = scratch_copy(dense)
        if not all(mask.all() for _, mask in cut.masks):
            tensors = named_tensors(model)
            apply_masks_([tensors[name] for name, _ in cut.masks], [mask for _, mask in cut.masks])
            with full_precision(self.batches.device):
                refit(batches or self.batches, dense, model, self._layers, cut.masks)
        cut.removal.apply(model)
        return Repaired(cut, model, self.judge(model))

    def recovered(self, start: Repaired, steps: int) -> Repaired:
        if not steps:
            return start
        start = replace(start, model=scratch_copy(start.model))
        with full_precision(self.batches.device):
            distil(self.batches, start.model, start.cut.masks, self._frozen, steps, self.judge)
        return replace(start, drift=self.judge(start.model))

    def __call__(self, cut: Cut) -> Repaired:
        return self.recovered(self.refitted(cut), self.steps)

    def changes(self, result: Repaired) -> dict[str, Tensor]:
        """New values, by name, for the tensors that differ from the dense model's."""
        with full_precision(self.batches.device):
            update_norms(self.batches, result.model)
        before, after = named_tensors(self.batches.reference), named_tensors(result.model)
        return {name: values for name, values in after.items() if not torch.equal(values, before[name])}
