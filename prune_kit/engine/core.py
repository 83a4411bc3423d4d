"""The Engine: the parts that prune one live model, and the event that drives them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prune_kit.engine.live import LiveModel
from prune_kit.engine.preparing import analysis_for, strategy_for
from prune_kit.engine.refitting import Refitter
from prune_kit.engine.scoring import Scorer
from prune_kit.engine.shrinking import shrink_live_model
from prune_kit.graph.tracer import batch_size_of
from prune_kit.importance.penalty import group_lasso
from prune_kit.model.example import Example
from prune_kit.model.rollback import Rollback
from prune_kit.options import Options, check_number
from prune_kit.planning.advice import drift_warning
from prune_kit.planning.analysis import Analysis
from prune_kit.training.optimizers import Attachment, Attachments


class Engine:
    """Takes one live model to its target. Building it checks the target's reach, and changes nothing.

    `analysis` is for a caller that has one already. `owns_model` says that the model is our own copy.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Example,
        options: Options,
        analysis: Analysis | None = None,
        *,
        owns_model: bool = False,
    ) -> None:
        self.options, self.example, self._owns_model = options, example, owns_model
        self._attachments = Attachments()
        self.progress, self.was_interrupted = 0.0, False
        self.drift: dict[str, Any] | None = None
        self.snapshot: dict[str, Tensor] | None = None
        self.refusal: str | None = None
        """Why it can't go on until a state is loaded."""
        self.prepare(model, analysis or analysis_for(model, example, options))

    def prepare(self, model: nn.Module, analysis: Analysis) -> None:
        """Build the parts that depend on what can be cut. Until the first event, this may be done anew."""
        self.strategy, self.analysis = strategy_for(analysis, self.options), analysis
        self.live = LiveModel(model, analysis, self.strategy, self._attachments)
        self.scorer = Scorer(self.live, self.options)
        self.refitter = Refitter(self.live, self.scorer, self.options, owns_model=self._owns_model)

    @property
    def model(self) -> nn.Module:
        return self.live.model

    def summary(self) -> dict[str, Any]:
        head: dict[str, Any] = {"granularity": self.options.granularity, "progress": self.progress, "drift": self.drift}
        head["samples"] = batch_size_of(self.example)  # that the MACs are counted for
        return head | self.strategy.totals() | self.strategy.details()

    @torch.no_grad()
    def time_ahead(self) -> None:
        """Fix the widths that give the speed-up, unless a loaded state has."""
        if self.strategy.awaits_timing:
            self.strategy.time_ahead(self.scorer.inputs())

    @torch.no_grad()
    def step(self, progress: float, *, calibration: Iterable[Any] | None = None) -> None:
        check_number("progress", progress, lambda value: 0 <= value <= 1, "from 0 to 1")
        self._check_may_go_on()
        if progress <= self.progress:
            self.scorer.check_weights()
            self.apply_masks()
            return
        with Rollback() as undo:
            undo.callback(self.strategy.restorer())
            for part in (self, self.scorer):
                undo.keep_entries(vars(part))
            if self.options.calibrated_dimensions:
                self.live.keep_structure(undo)
            if calibration is None:
                self._select(progress, undo)
            else:
                self._refit(progress, calibration, undo)
            self.progress = float(progress)
            self.scorer.end_event()
            self.apply_masks()
            if advice := calibration is not None and drift_warning(self.drift, self.options):
                warnings.warn(advice, stacklevel=1)

    def _check_may_go_on(self) -> None:
        if self.refusal:
            raise ValueError(self.refusal)

    def _select(self, progress: float, undo: Rollback) -> None:
        live = self.live
        undo.keep_values(live.tensors.by_name().values() if self.strategy.has_weight_norm else live.tensors.masked())
        self.strategy.select(progress, self.scorer.criterion(False), self.scorer.inputs())
        self.drift = None
        live.apply_edits()
        live.rescale_magnitudes()

    def _refit(self, progress: float, calibration: Iterable[Any], undo: Rollback) -> None:
        changes, self.drift, self.was_interrupted = self.refitter.select(progress, calibration)
        undo.keep_values(self.live.tensors.by_name().values())  # only now, since the refit needed the memory
        self.live.apply_edits()
        tensors = self.live.tensors.by_name()
        for name, values in changes.items():
            tensors[name].copy_(values)

    def shrink_in_place(self) -> None:
        if self.progress < 1:
            raise RuntimeError(f"The model can shrink in place only at progress 1; it is at {self.progress:g}.")
        if self.strategy.shrinks and not self.live.shrunk:
            shrink_live_model(self.live)
            self.snapshot = None

    def penalty(self) -> Tensor:
        if self.live.sharded:
            raise ValueError("The penalty can't be used with a sharded model.")
        return group_lasso(self.live.tensors.weights(), self.options.granularity)

    def attach(self, optimizer: Optimizer) -> Attachment:
        return self._attachments.attach(optimizer, self._observe_gradients, self.apply_masks)

    @torch.compiler.disable
    def _observe_gradients(self, optimizer: Optimizer) -> None:
        self._check_may_go_on()
        if self.progress < 1:
            self.scorer.observe_gradients(optimizer)

    @torch.compiler.disable
    def apply_masks(self, optimizer: Optimizer | None = None) -> None:
        if self.scorer.events:
            self.live.apply_masks(optimizer)

    @torch.compiler.disable
    def mask_gradients(self) -> None:
        if self.scorer.events:
            self.live.mask_gradients()
