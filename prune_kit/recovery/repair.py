"""From a choice of what to cut to the weights that best make up for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.budget import JUDGING, Cost, Schedule
from prune_kit.calibration.judge import Judge
from prune_kit.calibration.stream import TrainingData
from prune_kit.graph.tape import Tape
from prune_kit.model.copying import light_copy, scratch_copy
from prune_kit.model.layers import Layer
from prune_kit.model.modes import full_precision
from prune_kit.model.naming import is_within, named_tensors
from prune_kit.ops.masking import apply_masks_
from prune_kit.recovery.compensation import compensate
from prune_kit.recovery.distillation import SHORTEST_TRIAL, Distillation, trial_length
from prune_kit.recovery.features import Features
from prune_kit.recovery.head import HeadScale, starved_head
from prune_kit.recovery.norms import update_norms
from prune_kit.recovery.optimizer import muon_macs
from prune_kit.recovery.refit import refit
from prune_kit.surgery.edits import Slice
from prune_kit.surgery.masks import rescale_magnitudes
from prune_kit.surgery.plan import Plan

# Fitting a layer to disturbed inputs weakens whatever the calibration data seldom shows, such as its missing classes.
# Held-out data shows only part of that harm, so that fit must win clearly.
CLEAR_GAIN = 0.85


@dataclass(frozen=True)
class Cut:
    """The keep-`masks` by tensor, the edits that take effect at once, and the `removal` of masked modules.

    `narrowing` slices the masked channels away. Only the student of a recovery has it applied, to train faster.
    """

    masks: Sequence[tuple[str, Tensor]] = ()
    resizing: Plan = field(default_factory=Plan)
    removal: Plan = field(default_factory=Plan)
    narrowing: Plan = field(default_factory=Plan)
    bypassed: Sequence[str] = ()  # those of the removed modules that their masks alone don't switch off

    @property
    def masks_anything(self) -> bool:
        return not all(mask.all() for _, mask in self.masks)


@dataclass(frozen=True)
class Repaired:
    """`model` is a masked float32 copy, with the cut's edits applied, and `loss` its loss on held-out data."""

    cut: Cut
    model: nn.Module
    loss: float
    is_refitted: bool = False

    @property
    def awaits_refit(self) -> bool:
        return not self.is_refitted and self.cut.masks_anything


class Repair:
    """`layers` may be refitted, and all tensors but the `frozen` trained, for `steps` or for what the budget allows.

    With `survives_ctrl_c`, an interrupted recovery gives its best state so far, and sets `was_interrupted`.
    """

    def __init__(
        self,
        batches: Batches,
        layers: Sequence[Layer],
        frozen: Collection[str],
        steps: int | None,
        *,
        survives_ctrl_c: bool = False,
    ) -> None:
        self.batches, self._steps, self._survives_ctrl_c = batches, steps, survives_ctrl_c
        self.was_interrupted = False
        tensors = named_tensors(batches.reference)
        # The data shows only some rows of an embedding table, and a head that is tied to one must stay so.
        looked_up = {
            id(tensors[name]) for step in batches.tape.steps if step.name == "embedding" for name in step.stored
        }
        self._tables = {name for name, tensor in tensors.items() if id(tensor) in looked_up}
        self._layers = layers
        self._frozen = {*frozen, *(name for name in tensors if is_within(name, batches.outside))}
        self.judge = Judge(batches, batches.some(batches.judging, batches.budget.samples(JUDGING)), tf32=True)

    def _copy(self, model: nn.Module, cut: Cut) -> nn.Module:
        """Tables that the cut leaves alone are shared, since they are most of a small language model."""
        tensors = named_tensors(model)
        edited = {name for name, _ in cut.masks} | (cut.resizing + cut.narrowing).tensor_edits.keys()
        own = {id(tensors[name]) for name in edited if name in tensors}
        shared = [tensors[name] for name in self._tables if name in tensors and id(tensors[name]) not in own]
        return scratch_copy(model, {id(tensor): tensor for tensor in shared})

    def _compensated(self, cut: Cut) -> nn.Module:
        if not cut.masks_anything:  # the later steps replace what they change, so it may share the dense weights
            return light_copy(self.batches.reference)
        tensors = named_tensors(model := self._copy(self.batches.reference, cut))
        rescale_magnitudes(tensors, self._layers, cut.masks)
        apply_masks_([tensors[name] for name, _ in cut.masks], [mask for _, mask in cut.masks])
        with full_precision(self.batches.device):
            compensate(self.batches, model, self._layers, cut.masks)
        return model

    def compensated(self, cut: Cut) -> Repaired:
        """Each layer makes up for what it has lost. This needs no pass over the data, so it serves to compare cuts.

        Only later layers can make up for a removed block, so such a cut is also refitted, where the budget allows.
        """
        start = self._finished(cut, self._compensated(cut))
        return self.refitted(start) if cut.removal.edits and self.batches.budget.affords_many_refits else start

    def refitted(self, start: Repaired, *, is_last: bool = False) -> Repaired:
        """Each layer also makes up for the layers before it, if that holds up.

        If no other cut follows, the Gram matrices make room for the activations.
        """
        if not start.awaits_refit:
            return start
        dense, chained = self.batches.reference, self._compensated(cut := start.cut)
        if is_last:
            self.batches.grams.clear()
        if cut.resizing.edits:  # a layer can be fitted only to an output of its own size
            cut.resizing.apply(dense := light_copy(dense))
            cut.resizing.apply(chained)
        with full_precision(self.batches.device):
            layers = [one for one in self._layers if one.weight not in self._tables]
            refit(self.batches, dense, chained, layers, cut.masks, cut.bypassed)
        together = self._finished(cut, chained)
        return replace(together if together.loss <= CLEAR_GAIN * start.loss else start, is_refitted=True)

    def _finished(self, cut: Cut, model: nn.Module) -> Repaired:
        (cut.resizing + cut.removal).apply(model)
        if cut.resizing.edits:
            with full_precision(self.batches.device):
                self._head.fit(model)
        return Repaired(cut, model, self.judge.loss(model))

    @cached_property
    def _head(self) -> HeadScale:
        return HeadScale(self.batches, self._frozen)

    def recovered(self, start: Repaired, *, briefly: bool = False) -> Repaired:
        """After a distillation. A brief one tells how well a cut recovers."""
        batches, cut = self.batches, start.cut
        if self._steps == 0 or not batches.held_out or not start.loss:
            return start
        gone = cut.removal.removed
        narrowing = cut.narrowing.renamed(lambda name: None if is_within(name, gone) else name)
        narrowing.apply(student := self._copy(start.model, cut))
        with full_precision(batches.device, tf32=True):
            fast = _image_readers(batches, cut.resizing)
            frozen = {*self._frozen, *starved_head(batches), *self._tables.difference(fast)}
            schedule = self._schedule(student, frozen)
            if not (trial_length(schedule.steps) if briefly else schedule.steps):
                return start
            masks = [] if narrowing.edits or cut.removal.edits else cut.masks
            features = Features(batches, student, narrowing)
            try:
                distillation = Distillation(batches, self._data, self.judge, student, features, masks, frozen, fast)
                distillation.run(schedule, briefly=briefly)
            except KeyboardInterrupt:
                if briefly or not self._survives_ctrl_c:
                    raise
                self.was_interrupted = True
        _widen(student, narrowing, model := self._copy(start.model, cut))
        trained = replace(start, model=model, loss=self.judge.loss(model))
        return min(start, trained, key=lambda one: (self.shortfall(one), one.loss))

    def shortfall(self, repaired: Repaired) -> float:
        """How far the metric has fallen, for the tasks whose metric decides. It is 0 if there are none."""
        outputs = {task.output for task in self.batches.objective.tasks if task.metric_decides}
        if not outputs:
            return 0.0
        measures = drift.outputs if (drift := self.judge.drift(repaired.model)) else []
        return 1 - min((measure.value for measure in measures if measure.name in outputs), default=0.0)

    @cached_property
    def _data(self) -> TrainingData:
        return TrainingData(self.batches)

    def _schedule(self, student: nn.Module, frozen: Collection[str]) -> Schedule:
        batches = self.batches
        cost = Cost.of(student, batches.first, Tape(student, batches.first))
        macs = muon_macs(weight for name, weight in student.named_parameters() if name not in frozen)
        samples = batches.samples + batches.reader.samples_left
        schedule = batches.budget.schedule(cost, macs, self._data.batch_size, samples, self._data.work)
        if self._steps:
            return schedule._replace(steps=self._steps, seeks_rate=True)
        return schedule if schedule.steps >= SHORTEST_TRIAL else schedule._replace(steps=0)

    def __call__(self, cut: Cut) -> Repaired:
        return self.last_recovery(self.refitted(self.compensated(cut), is_last=True))

    def last_recovery(self, start: Repaired) -> Repaired:
        """No other cut follows, so the Gram matrices make room for the optimizer."""
        self.batches.grams.clear()
        return self.recovered(start)

    def changes(self, result: Repaired) -> dict[str, Tensor]:
        """New values, by name, for the tensors that differ from the dense model's."""
        with full_precision(self.batches.device):
            update_norms(self.batches, result.model)
        before, after = named_tensors(self.batches.reference), named_tensors(result.model)
        return {name: values for name, values in after.items() if not torch.equal(values, before[name])}


def _image_readers(batches: Batches, resizing: Plan) -> list[str]:
    """The tensors whose meaning a resize changes: the first layer's, and the tables of positions."""
    if not resizing.edits:
        return []
    first = next((step.stored for step in batches.tape.steps if step.stored and step.name in ("conv2d", "linear")), [])
    return [*first, *resizing.tensor_edits]


def _widen(student: nn.Module, narrowing: Plan, masked: nn.Module) -> None:
    """Put the student's weights back in the places of `masked` from which `narrowing` took them."""
    targets = named_tensors(masked)
    for name, values in student.named_parameters():
        target, places = targets[name], [torch.arange(size) for size in values.shape]
        if values.shape == target.shape:
            target.copy_(values)
            continue
        for edit in narrowing.tensor_edits[name]:
            assert isinstance(edit, Slice)
            for axis, kept in edit.kept.items():
                places[axis] = kept if target.shape[axis] > 1 else places[axis]
        target[torch.meshgrid([one.to(target.device) for one in places], indexing="ij")] = values
