"""The engine behind `Pruner`, `prune` and the callback: plain PyTorch, with no Lightning in it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm.auto import tqdm

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.judge import Judge
from prune_kit.compat.collectives import alone
from prune_kit.compat.fsdp import local, local_rows, sharded_modules, whole
from prune_kit.graph.tracer import batch_size_of
from prune_kit.importance.criteria import Criterion, criterion_for
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.importance.penalty import group_lasso
from prune_kit.importance.taylor import TaylorSums
from prune_kit.model.checks import check_model
from prune_kit.model.copying import device_of, light_copy, plain_copy, scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.layers import check_finite
from prune_kit.model.naming import named_tensors, tensor_slots
from prune_kit.model.rollback import Rollback
from prune_kit.ops.masking import apply_masks_
from prune_kit.options import Options, check_number
from prune_kit.planning.advice import drift_warning
from prune_kit.planning.analysis import Analysis
from prune_kit.planning.channels import ChannelPruning
from prune_kit.planning.mixed import MixedPruning
from prune_kit.planning.resuming import resumed_progress
from prune_kit.planning.scoring import LiveLayers, summed_layers
from prune_kit.planning.strategy import Strategy
from prune_kit.planning.weights import WeightPruning
from prune_kit.recovery.repair import Repair, Repaired
from prune_kit.storage.models import FORMAT_VERSION, check_format
from prune_kit.storage.pretrained.saving import take_over_saving
from prune_kit.surgery.masks import rescale_magnitudes
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.tensors import DENSE_SHAPES, dense_shapes
from prune_kit.training.editing import edit_live_model
from prune_kit.training.optimizers import Attachment, nested, unwrapped
from prune_kit.training.zeroing import Zeroing


class Engine:
    """Scores, masks and shrinks one live model. Building it checks the target's reach, and changes nothing.

    `resumes` is a state that will be loaded. Its target may be in reach only with cuts that a new run would refuse.
    """

    def __init__(
        self, model: nn.Module, example: Example, options: Options, resumes: Mapping[str, Any] | None = None
    ) -> None:
        check_model(model)
        if not (example.args or example.kwargs) and (options.granularity == "channel" or options.keep_macs):
            raise ValueError("example_inputs is needed to find coupled channels and to count MACs.")
        self.options, self.example = options, example
        live, self.sharded = model, bool(sharded_modules(model))
        if self.sharded:
            if options.calibrated_dimensions:
                raise ValueError(
                    f"{options.calibrated_dimensions[0]} needs calibration, which a sharded model can't have."
                )
            if options.speedup:
                raise ValueError("speedup can't be used with a sharded model. Give keep_macs instead.")
            model = plain_copy(model)  # gathered once, for the analysis
        self.analysis = Analysis(model, example, options.ignore, options.portable)
        if resumes:
            check_format(resumes, "The pruner's state")
            self.analysis.follow_saved(resumes["masks"])
        self._choose_strategy(model)
        self._shapes = {name: list(tensor.shape) for name, tensor in named_tensors(model).items()}
        self._dense_shapes = {name: list(shape) for name, shape in dense_shapes(model).items()}
        self._needs_gradients = criterion_for(options.criterion, False).needs_gradients
        self._zeroing = Zeroing()
        self._attachments: WeakKeyDictionary[Optimizer, Attachment] = WeakKeyDictionary()
        self._taylor = TaylorSums()
        self._snapshot: dict[str, Tensor] | None = None
        # Ranks are often seeded apart, and must still draw the same random scores.
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._seed = 0 if distributed else torch.initial_seed()
        self._events = 0
        self.progress = 0.0
        self.shrunk = False
        self.owns_model = False
        """Whether the model is our own copy. Ctrl-C then merely ends a recovery, with its best state so far."""
        self.was_interrupted = False
        self.applied = Plan()
        """The edits that the live model has had before any shrink."""
        self.drift: dict[str, Any] | None = None
        self.filter_sums: Mapping[str, Tensor] = {}
        self.follow(live)

    def _choose_strategy(self, model: nn.Module) -> None:
        options = self.options
        limits = self.analysis.limits(options.limits)
        channels = MixedPruning if options.calibrated_dimensions else ChannelPruning
        kind = channels if options.granularity == "channel" else WeightPruning
        # A calibrated event leaves inference mode, and then writes to the masks.
        with torch.inference_mode(False), tqdm(bar_format="Analysing the model…", leave=False, disable=None):
            self.strategy: Strategy = kind(self.analysis, options, limits)
            self.strategy.masks(device_of(model))
        self._summed = summed_layers(self.strategy, model, self.example.outside)

    def follow(self, model: nn.Module) -> None:
        """Go on with a model that has the same tensors in other modules."""
        self.model = self.analysis.model = model
        self._live = LiveLayers(model, self.strategy, self._summed)
        for name, (module, attribute) in tensor_slots(model).items():
            if name in self._dense_shapes and list(getattr(module, attribute).shape) != self._dense_shapes[name]:
                vars(module).setdefault(DENSE_SHAPES, {})[attribute] = tuple(self._dense_shapes[name])

    def summary(self) -> dict[str, Any]:
        head: dict[str, Any] = {"granularity": self.options.granularity, "progress": self.progress, "drift": self.drift}
        head["samples"] = batch_size_of(self.example)  # that the MACs are counted for
        return head | self.strategy.totals() | self.strategy.details()

    @torch.no_grad()
    def step(self, progress: float, *, calibration: Iterable[Any] | None = None) -> None:
        check_number("progress", progress, lambda value: 0 <= value <= 1, "from 0 to 1")
        with Rollback() as undo:
            if progress > self.progress and not self.shrunk:
                undo.callback(self.strategy.restorer())
                if calibration is None:  # a refit writes only at its end, and needs the memory until then
                    normed = self.strategy.has_weight_norm
                    undo.keep_values(self._live.by_name().values() if normed else self._live.masked())
                self._keep_state(undo, structure=bool(self.options.calibrated_dimensions))
            self._step(progress, calibration, undo)

    def _keep_state(self, undo: Rollback, *, structure: bool) -> None:
        undo.keep_entries(vars(self))
        if structure:
            undo.keep_structure(self.model)
            for optimizer in self._optimizers:
                undo.keep_entries(optimizer.state)

    def _step(self, progress: float, calibration: Iterable[Any] | None, undo: Rollback) -> None:
        l1 = self.score()
        if progress <= self.progress or self.shrunk:
            if l1 is not None and not l1.sum().isfinite():
                check_finite(self._live.summed, list(self.filter_sums.values()), "weights")
        elif calibration is None:
            self.strategy.select(progress, self.criterion(False), self.scoring_inputs(l1))
            self.drift = None
            self._apply_live_plan()
            self._rescale_magnitudes()
        else:
            changes = self._select_and_refit(progress, l1, calibration)
            undo.keep_values(self._live.by_name().values())
            self._apply_live_plan()
            tensors = self._live.by_name()
            for name, values in changes.items():
                tensors[name].copy_(values)
        if pruned := progress > self.progress:
            self.progress, self._events, self._taylor = float(progress), self._events + 1, TaylorSums()
        self.apply_masks()
        if pruned and calibration is not None and (advice := drift_warning(self.drift, self.options)):
            warnings.warn(advice, stacklevel=1)

    def _select_and_refit(self, progress: float, l1: Tensor | None, calibration: Iterable[Any]) -> dict[str, Tensor]:
        """Returns the new values of the tensors that the refit changes."""
        if self.sharded:
            raise ValueError("calibration can't be used with a sharded model.")
        check_finite(self.strategy.layers, self._live.weights(), "weights")
        with torch.inference_mode(False), torch.no_grad():  # scoring and recovery need gradients
            batches, restore = self.batches(calibration), self.strategy.restorer()

            def attempt() -> tuple[Repair, Repaired]:
                restore()
                repair, inputs = self.repair(batches), self.scoring_inputs(l1, batches)
                return repair, self.strategy.repaired(progress, self.criterion(True), inputs, repair)

            repair, result = batches.retrying(attempt)
            batches.grams.clear()
            changes, drift = repair.changes(result), Judge(batches).drift(result.model)
        self.drift, self.was_interrupted = asdict(drift) if drift else None, repair.was_interrupted
        return changes

    def batches(self, calibration: Iterable[Any]) -> Batches:
        reference = light_copy(self.model) if self.owns_model else scratch_copy(self.model)
        return Batches(calibration, self.example, reference, self.options.task, self.options.effort)

    def repair(self, batches: Batches) -> Repair:
        layers, steps = self.strategy.refitted, self.options.recover
        return Repair(batches, layers, self.analysis.ignored, steps, survives_ctrl_c=self.owns_model)

    def _rescale_magnitudes(self) -> None:
        if not self.shrunk and self.strategy.has_weight_norm:
            masks = list(zip(self.strategy.masked, self.strategy.masks(device_of(self.model))))
            rescale_magnitudes(self._live.by_name(), self.strategy.layers, masks)

    def _apply_live_plan(self) -> None:
        if (plan := self.strategy.live_plan()).edits and not self.applied.edits:
            self._edit_live_model(plan)
            self.applied = plan
            if self._snapshot is not None:
                self._snapshot = {name: plan.edited(name, values) for name, values in self._snapshot.items()}

    def attach(self, optimizer: Optimizer) -> Attachment:
        optimizer = unwrapped(optimizer)
        if optimizer in self._attachments:
            self._attachments[optimizer].remove()
        self._attachments[optimizer] = Attachment(optimizer, self._observe_gradients, self.apply_masks)
        return self._attachments[optimizer]

    @torch.compiler.disable
    @torch.no_grad()
    def mask_gradients(self) -> None:
        if self._events and not self.strategy.shrinks:
            weights = zip(self.strategy.masked, self._live.masked())
            self.mask({name: weight.grad for name, weight in weights if weight.grad is not None})

    def penalty(self) -> Tensor:
        if self.sharded:
            raise ValueError("The penalty can't be used with a sharded model.")
        return group_lasso(self._live.weights(), self.options.granularity)

    def shrink(self) -> Any:
        smaller = plain_copy(self.model)
        if not self.shrunk:
            self.mask(named_tensors(smaller))
            self._check_shrink(smaller)
            self.strategy.plan().apply(smaller)
        take_over_saving(smaller)
        return smaller

    def shrink_in_place(self) -> None:
        if self.progress < 1:
            raise RuntimeError(f"The model can shrink in place only at progress 1; it is at {self.progress:g}.")
        if self.shrunk or not self.strategy.shrinks:
            return
        if self.sharded:
            raise ValueError("A sharded model can't shrink in place. shrink() gathers a smaller copy.")
        self._check_shrink(self.model)
        with Rollback() as undo:
            undo.keep_values(self._live.masked())
            self._keep_state(undo, structure=True)
            self._cut_live_model()

    def _check_shrink(self, model: nn.Module) -> None:
        with alone():  # the forward may call collectives, and the other ranks need not be shrinking
            self.strategy.check_shrink(model)

    def _cut_live_model(self) -> None:
        self.apply_masks()
        self._edit_live_model(self.strategy.plan())
        self.shrunk, self._snapshot = True, None

    def _edit_live_model(self, plan: Plan) -> None:
        edit_live_model(self.model, plan, self._optimizers)
        self.follow(self.model)

    @property
    def _optimizers(self) -> list[Optimizer]:
        return [optimizer for outer in self._attachments for optimizer in nested(outer)]

    @property
    def has_snapshot(self) -> bool:
        return self._snapshot is not None

    def snapshot(self) -> None:
        tensors = self._live.by_name().items()
        self._snapshot = {name: whole(tensor.detach()).to("cpu", copy=True) for name, tensor in tensors}

    @torch.no_grad()
    def rewind(self) -> None:
        if self._snapshot is None:
            raise RuntimeError("There is nothing to rewind to: call snapshot() first.")
        tensors = self._live.by_name()
        for name, values in self._snapshot.items():
            local(tensors[name]).copy_(local_rows(tensors[name], values))
        self.apply_masks()

    def state_dict(self) -> dict[str, Any]:
        plan = self.strategy.plan()
        return {
            "format_version": FORMAT_VERSION,
            "options": self.options.describe(),
            "progress": self.progress,
            "events": self._events,
            "seed": self._seed,
            "shapes": self._shapes,
            "dense_shapes": self._dense_shapes,
            "masks": self.strategy.state_dict(),
            "cuts": plan.state_dict(),
            "applied": self.applied.state_dict(),
            "drift": self.drift,
            "shrunk": self.shrunk,
            "taylor": self._taylor.total,
            "snapshot": self._snapshot,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        progress = resumed_progress(state, self.options, self._shapes)
        saved, now = state["options"], self.options.describe()
        if self.applied.edits and self.applied != Plan.from_state(state.get("applied") or {"groups": {}}):
            raise ValueError("The model has been resized, and this state has another size. Load it with a fresh model.")
        if self.shrunk and not (
            state["shrunk"] and torch.equal(state["masks"]["keep"].cpu(), self.strategy.state_dict()["keep"])
        ):
            raise ValueError(
                "The model has shrunk in place, and this state has other masks. Load it with a fresh model."
            )
        if not self.progress and self.analysis.follow_saved(state["masks"]):
            self.analysis.model = plain_copy(self.model) if self.sharded else self.model
            self._choose_strategy(self.analysis.model)
            self.follow(self.model)
        self.strategy.load_state_dict(state["masks"] | {"applied": state.get("applied")})
        if saved["speedup"] != now["speedup"]:
            self.strategy.forget_target()
        self.progress, self._events, self._seed = progress, state["events"], state["seed"]
        self._taylor.total = state["taylor"] if saved["ignore"] == now["ignore"] else None
        self._apply_live_plan()
        self._snapshot, self.drift = state["snapshot"], state.get("drift")
        if state["shrunk"] and not self.shrunk:
            self._cut_live_model()
        self.apply_masks()

    def score(self) -> Tensor | None:
        """One call of the op for all convs, and for whatever else the strategy scores by (K,C) sums."""
        if not self._live.summed:
            return None
        flat, self.filter_sums = self._live.sums()
        return flat

    def criterion(self, calibrated: bool) -> Criterion:
        criterion = criterion_for(self.options.criterion, calibrated)
        if criterion.needs_calibration and not calibrated:
            raise ValueError(f"criterion={criterion.name!r} needs calibration batches.")
        if not self.can_score() and all(weight.grad is None for weight in self._live.weights()):
            raise ValueError(
                f"criterion={criterion.name!r} needs gradients, so it serves a training run. In your own loop, attach "
                "the optimizer and train, or call backward."
            )
        return criterion

    def scoring_inputs(self, l1: Tensor | None, batches: Batches | None = None) -> ScoringInputs:
        own = self._live.of_the_strategy(l1)
        return ScoringInputs(
            self._live.by_name, self._live.weights(), own, self._taylor, self._seed + self._events, batches
        )

    @torch.no_grad()
    def time_ahead(self) -> None:
        """Fix the widths that give the speed-up, unless a loaded state has."""
        if self.strategy.awaits_timing:
            self.strategy.time_ahead(self.scoring_inputs(self.score()))

    @torch.compiler.disable
    @torch.no_grad()
    def _observe_gradients(self, optimizer: Optimizer) -> None:
        if not self._needs_gradients or self.progress >= 1:
            return
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        weights = self._live.weights()
        gradients = [weight.grad if id(weight) in own else None for weight in weights]
        self._taylor.observe(weights, gradients, self.strategy.reduce)

    @torch.compiler.disable
    @torch.no_grad()
    def apply_masks(self, optimizer: Optimizer | None = None) -> None:
        if self.shrunk or not self._events or not self.strategy.masked:
            return
        tensors = self._live.masked()
        self._zeroing(tensors, self.strategy.masks(tensors[0].device), optimizer)

    @torch.no_grad()
    def mask(self, tensors: Mapping[str, Tensor]) -> None:
        """Apply the masks to tensors shaped like the model's, such as their running averages."""
        masks = self.strategy.masks(device_of(self.model))
        pairs = [(tensors[name], mask) for name, mask in zip(self.strategy.masked, masks) if name in tensors]
        apply_masks_([local(tensor) for tensor, _ in pairs], [local_rows(t, mask.to(t.device)) for t, mask in pairs])

    def can_score(self) -> bool:
        return not self._needs_gradients or self._taylor.total is not None

    def decisions(self) -> dict[str, Any]:
        return {
            "masks": self.strategy.state_dict(),
            "progress": self.progress,
            "events": self._events,
            "drift": self.drift,
        }

    @torch.no_grad()
    def adopt(self, decisions: Mapping[str, Any]) -> None:
        """Take over what the pruner of an equal model, on another rank, has decided."""
        self.score()
        self.strategy.load_state_dict(decisions["masks"])
        self._apply_live_plan()
        self._rescale_magnitudes()
        self.drift = decisions["drift"]
        if decisions["events"] != self._events:
            self.progress, self._events, self._taylor = decisions["progress"], decisions["events"], TaylorSums()
        self.apply_masks()
