"""One fit's pruning, from the first batch that runs the network: what happens before each training step."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn

from prune_kit.callbacks import monitors, refitting
from prune_kit.callbacks.averages import Average, Twins, find_averages
from prune_kit.callbacks.discovery import Usage, find_network
from prune_kit.callbacks.distillation import Distillation
from prune_kit.callbacks.flow import leaves
from prune_kit.callbacks.length import seconds_trained
from prune_kit.callbacks.ranks import Ranks, allows_unused_parameters, alone_unless_sharded
from prune_kit.callbacks.record import Record
from prune_kit.callbacks.resizing import Resizer, live_plan, recompile_if_hooked, replay
from prune_kit.callbacks.sampling import network_calls, training_batches
from prune_kit.callbacks.settings import Settings
from prune_kit.callbacks.statistics import refresh_statistics
from prune_kit.compat.lightning import around
from prune_kit.engine import Engine
from prune_kit.engine.shrinking import shrunk_copy
from prune_kit.engine.snapshot import rewind, snapshot_of
from prune_kit.engine.state import analysis_to_resume, restore, state_of
from prune_kit.importance.penalty import group_lasso
from prune_kit.model.errors import first_line
from prune_kit.model.naming import named_tensors
from prune_kit.surgery.equivalence import ShrinkError
from prune_kit.tasks.drift import describe_drift, describe_tasks


class Run:
    """`saved` is what `state_dict` gave in an earlier part of the run, if there was one."""

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        usage: Usage,
        record: Record,
        resizer: Resizer,
        saved: Mapping[str, Any],
    ) -> None:
        self.trainer, self.module, self.settings = trainer, trainer.lightning_module, settings
        self.usage, self.record, self._resizer = usage, record, resizer
        self.engine = self._build_engine(saved.get("pruner"), record)
        self._twins = Twins(self.module, {name: of for name, of in usage.twins.items() if name not in record.moving})
        self._first_step, self._scored_in = trainer.global_step, -1
        distills = settings.distill and settings.cuts
        self._distillation = Distillation(self.module, usage.receiver, settings.options.task) if distills else None
        if self._distillation and "teacher" in saved:
            self._distillation.make_teacher(self.dense_copy(), saved)
        elif self._distillation and self.engine.progress == 1:
            rank_zero_warn("distill has no effect: the model was pruned without it, so no dense copy was kept.")

    def _build_engine(self, state: Mapping[str, Any] | None, record: Record) -> Engine:
        settings = self.settings
        module: nn.Module = self.module
        if live_plan(state).edits:
            module = self._resizer.dense_copy(module, state, record.moving)
        else:
            self._resizer.remember(module)
        example = self.usage.timed if settings.options.speedup else self.usage.traced
        options = dataclasses.replace(settings.options, recover=settings.options.recover or 0)  # training recovers
        network = find_network(module, settings.network)
        with alone_unless_sharded(module):
            engine = Engine(network, example, options, analysis_to_resume(network, example, options, state))
        engine.strategy.trains_on = True
        if state:
            restore(engine, state)
        engine.live.follow(find_network(self.module, settings.network))
        return engine

    def reload(self, record: Record, saved: Mapping[str, Any]) -> None:
        """Describe another checkpoint of the same module, as for a test after the fit."""
        self.record, self.engine = record, self._build_engine(saved.get("pruner"), record)

    def start(self, batch: Any, patches: ExitStack) -> None:
        trainer, engine, record = self.trainer, self.engine, self.record
        self.ranks = Ranks(trainer, patches)
        self.ranks.decide_once(engine, engine.time_ahead)
        for optimizer in trainer.optimizers:
            patches.callback(engine.attach(optimizer).remove)
        if self._distillation:
            patches.enter_context(around(trainer, "training_step", self._distillation.watching))
        needs_method = not record.origin or (self.settings.needs_calibration and not self._refit_batches)
        if needs_method and not engine.live.sharded:
            record.chosen_batches, record.trains_first, trained = self.ranks.on_first(
                partial(self._choose_method, batch)
            )
            if not trained:
                record.scores.pop("control", None)
        record.twins = self.usage.twins
        if record.origin is None:
            record.origin = trainer.current_epoch, trainer.global_step
            record.origin_seconds = seconds_trained(trainer)
        if not self.settings.cuts:
            engine.progress = 1.0  # with no event, so there is no refit, no rewind and no penalty either

    def _choose_method(self, batch: Any) -> tuple[int, bool, bool]:
        """The batches to refit on, whether to train first, and whether the model came trained."""
        trainer, settings = self.trainer, self.settings
        is_new = not (trainer.global_step or self.engine.progress)
        may_refit = settings.method_is_open and is_new and settings.cuts
        if not (may_refit or settings.needs_calibration or "control" in self.record.scores):
            return 0, False, False
        trained = refitting.knows_its_task(trainer, batch, self.usage.moment)
        needs_refit = settings.cuts and settings.needs_calibration
        refits = needs_refit or (may_refit and (trained or refitting.have_learnt(self._weights())))
        count = refitting.batches_to_refit_on(trainer, batch) if refits else 0
        return count, bool(refits) and settings.ramp.is_default and not trained, trained

    def _weights(self) -> list[Tensor]:
        tensors = named_tensors(self.engine.model)
        return [tensors[layer.weight] for layer in self.engine.strategy.layers]

    @property
    def _refit_batches(self) -> int:
        settings = self.settings
        chosen = self.record.chosen_batches if settings.method_is_open or settings.needs_calibration else 0
        return settings.calibration_batches or chosen

    @property
    def is_learning(self) -> bool:
        """Whether the single cut is still to come, and waits for the model to learn its task."""
        return self.engine.progress < 1 and self._refit_batches > 0 and self.record.trains_first

    def advance(self, batch_index: int, batch: Any = None) -> None:
        """Prune if an event is due. `batch` is None at an epoch's start, where a refit must wait for the loader."""
        trainer, engine, settings = self.trainer, self.engine, self.settings
        assert self.record.origin is not None
        if trainer.global_step <= self._first_step + 1:
            self.notice_averages()
        # A change of shapes waits until an EMA can be told from a teacher, which takes up to two steps.
        too_early = self._twins.undecided and trainer.global_step < self.record.origin[1] + 2
        if engine.progress < 1:
            rewinds_to_here = settings.rewind_epoch is not None and trainer.current_epoch >= settings.rewind_epoch
            if rewinds_to_here and engine.snapshot is None:
                engine.snapshot = snapshot_of(engine.live)
            refits = self._refit_batches > 0
            waits = self.is_learning
            progress = settings.ramp.progress(trainer, self.record, batch_index, refits=refits, waits=waits)
            progress = 1.0 if waits and self.record.has_converged else progress
            monitors.forget_scores(trainer, stopping_too=not waits or progress > 0)
            is_held = (refits and batch is None) or (too_early and settings.options.live_dimensions)
            if progress > engine.progress and engine.scorer.can_score and not is_held:
                self._prune(progress, batch)
        is_due = settings.shrink_at_target and settings.cuts and engine.progress == 1
        if is_due and not (engine.live.shrunk or too_early):
            self._shrink()
        if self._scored_in != trainer.current_epoch:
            engine.step(engine.progress)
            self._scored_in = trainer.current_epoch

    def _prune(self, progress: float, batch: Any) -> None:
        engine, settings, count = self.engine, self.settings, self._refit_batches
        if self._distillation and self._distillation.teacher is None:
            self._distillation.make_teacher(self.dense_copy(), None)
        averages, applied = self._averages(), engine.live.applied
        batches = training_batches(self.trainer, batch, count) if count else None
        try:
            self.ranks.decide_once(engine, partial(self._step, progress, batches))
        except Exception as error:
            if not count or settings.calibration_batches or settings.needs_calibration:
                raise
            self.record.chosen_batches = 0  # nobody asked for the refit, so it must not end the run
            rank_zero_warn(f"The model could not be refitted, so it is pruned on the ramp: {first_line(error)}")
            return
        self.record.forget_scores_of_earlier_cuts()
        if engine.live.applied is not applied:
            replay(engine.live.applied, averages)
            recompile_if_hooked(engine.live.applied)
            self.ranks.rewrap()
        if count:
            drift = [*describe_tasks(engine.drift), describe_drift(engine.drift)] if engine.drift else []
            rank_zero_info(" ".join([f"Pruned {progress:.0%} of the way, and refitted.", *drift]))
            self.ranks.share_weights(engine.model)
        self._scored_in = self.trainer.current_epoch
        if settings.rewind_epoch is not None and engine.snapshot is not None:
            rewind(engine.live, engine.snapshot)
        self._catch_up(averages)

    def _step(self, progress: float, batches: Iterable[Any] | None) -> None:
        calls = None if batches is None else network_calls(self.trainer, self.usage, batches)
        if calls and self.is_learning:
            with self.trainer.precision_plugin.forward_context():
                refresh_statistics(self.engine.model, calls, self.engine.example.outside)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Pruning changed the model a lot")  # its advice is to fine-tune
            self.engine.step(progress, calibration=calls)

    def _shrink(self) -> None:
        averages = self._averages()
        self.engine.shrink_in_place()
        replay(plan := live_plan(state_of(self.engine)), averages)
        recompile_if_hooked(plan)
        self.ranks.rewrap()

    def _averages(self) -> list[Average]:
        self.notice_averages()
        found = find_averages(self.trainer, self.settings.network, self.record.moving)
        # An EMA in a wrapper is known before it has changed, and a checkpoint must record that it was cut.
        for name, of in self.usage.twins.items():
            if any(average.copy is find_network(self.module, name) for average in found):
                self.record.moving[name] = of
        return found

    def notice_averages(self) -> None:
        """Find the copies of the network that have turned out to be EMAs, and apply the events that they missed."""
        moving = {name: of for name, of in self._twins.newly_moving().items() if name not in self.record.moving}
        self.record.moving |= moving
        if moving and self.engine.progress and not self.engine.live.shrunk:
            late = [Average(find_network(self.module, name), of, self.settings.network) for name, of in moving.items()]
            replay(self.engine.live.applied, late)
            recompile_if_hooked(self.engine.live.applied)
            self._catch_up(late)

    def _catch_up(self, averages: list[Average]) -> None:
        if self._refit_batches and self.record.chosen_batches:
            self._restart(averages)
        for average in averages:
            self.engine.live.mask(average.counterparts(self.engine.strategy.masked))

    @torch.no_grad()
    def _restart(self, averages: list[Average]) -> None:
        """Restart each EMA from the refitted weights, since the earlier ones make a poor model once they are masked."""
        tensors = named_tensors(self.engine.model)
        for average in averages:
            for name, tensor in average.counterparts(tensors).items():
                tensor.copy_(tensors[name])

    def whole_loss(self, loss: Tensor) -> Tensor:
        settings, fraction = self.settings, 1 / self.trainer.accumulate_grad_batches
        total = loss
        if settings.penalty and self.engine.progress < 1:
            total = total + settings.penalty * fraction * self._penalty(loss)
        if self._distillation:
            with self.trainer.precision_plugin.forward_context():
                total = total + settings.distill * fraction * self._distillation.loss(self.ranks.on_first)
        return total

    def _penalty(self, loss: Tensor) -> Tensor | float:
        if not allows_unused_parameters(self.trainer):
            return self.engine.penalty()
        # DDP has already reduced the weights that the step did not use, and refuses a gradient for them.
        used = set(map(id, leaves(loss)))
        weights = [weight for weight in self._weights() if id(weight) in used]
        return group_lasso(weights, self.settings.options.granularity) if weights else 0.0

    def dense_copy(self) -> nn.Module:
        return self._resizer.dense_copy(self.module, state_of(self.engine), self.record.moving)

    def shrink_fault(self) -> str | None:
        """Why the cut would not give the masked model, or None if it would. Sharded, this needs all ranks."""
        if self.engine.live.shrunk or not (self.engine.progress and self.engine.strategy.shrinks):
            return None
        try:
            shrunk_copy(self.engine.live)
        except ShrinkError as error:
            return str(error)
        except Exception as error:
            # A lack of memory, for one, says nothing about the cut, and must not cost a checkpoint.
            rank_zero_warn(f"The shrunk model could not be compared with the masked one: {first_line(error)}")
        return None

    def state_dict(self) -> dict[str, Any]:
        state = {"pruner": state_of(self.engine), "summary": self.engine.summary()}
        return state | (self._distillation.state_dict() if self._distillation else {})
