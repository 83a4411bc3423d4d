"""The callback: Lightning's hooks over a Pruner."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from prune_kit.callbacks import monitors, ranks, report, resizing
from prune_kit.callbacks.averages import averaged_tensors
from prune_kit.callbacks.discovery import Usage, discover, find_network
from prune_kit.callbacks.distillation import Distillation
from prune_kit.callbacks.ramp import Ramp
from prune_kit.callbacks.refitting import default_batches
from prune_kit.callbacks.sampling import training_calls
from prune_kit.callbacks.saving import complete_checkpoints
from prune_kit.compat.lightning import around, before_loading_weights, loss_changed
from prune_kit.engine import Engine
from prune_kit.importance.criteria import criterion_for
from prune_kit.model.copying import plain_copy
from prune_kit.model.errors import first_line
from prune_kit.model.naming import plain_name
from prune_kit.options import Options, check_count, check_number
from prune_kit.pruner import EnginePruner, Pruner
from prune_kit.storage.models import CALLBACK_KEY, check_format
from prune_kit.training.optimizers import check_sliceable


class PruningCallback(Callback):
    """Prunes the model to one target while it trains. docs/callback.md is the manual.

    Args:
        keep_macs: Target: the fraction of multiply-accumulates to keep.
        keep_params: Target: the fraction of parameters to keep.
        speedup: Target: a measured speed-up, such as 1.5.
        sparsity: Target: the fraction of channels, kernels or weights to remove.
        granularity: What is removed together: channel, kernel, weight or 2:4.
        criterion: What to score by, or a function from a weight to its scores.
        scope: Whether each layer loses the same share (layer), or all compete (global).
        ignore: Name globs or types of modules to leave whole.
        round_to: Keep widths at multiples of this.
        min_channels: The least that any layer keeps.
        max_sparsity: The most that a layer may lose, for all layers or by glob.
        runtime: How speedup is timed: eager, cuda_graph, compile, onnxruntime or a function.
        dimensions: What may be cut: all, or a list out of channels, heads, blocks and resolution.
        recover: Steps of label-free distillation after a calibrated cut, or 0 for none.
        start_epoch: The epoch at whose start pruning begins.
        end_epoch: The epoch from whose start the target holds.
        start_step: As start_epoch, in optimizer steps.
        end_step: As end_epoch, in optimizer steps.
        every_n_steps: Steps between two pruning events.
        schedule: cubic, linear, one_shot, or a function from the ramp's elapsed share to the target's share.
        module: Name of the submodule to prune. By default, all that trains.
        shrink_at_target: Cut the live model once the target is reached, so that the rest of the run is faster.
        penalty: Weight of a group-sparsity term that is added to the loss until the target is reached.
        calibration_batches: Training batches on which each event refits the weights that stay. By default, a
            model that is already trained gets one such event, and any other the ramp.
        distill: Weight of a loss term that follows the model as it was before the first event.
        rewind_epoch: After each event, put the kept weights back to what they were at the start of this epoch.
        verbose: Print a before/after table at the end.
    """

    def __init__(
        self,
        *,
        keep_macs: float | None = None,
        keep_params: float | None = None,
        speedup: float | None = None,
        sparsity: float | None = None,
        granularity: str | Literal[124] = "channel",
        criterion: Callable[[Tensor], Tensor] | str | None = None,
        scope: str | None = None,
        ignore: list[str | type[nn.Module]] | str | None = None,
        round_to: int | None = None,
        min_channels: int = 1,
        max_sparsity: float | dict[Any, float] | None = None,
        runtime: Callable[..., float] | str = "eager",
        dimensions: list[str] | str | None = None,
        recover: int | None = None,
        start_epoch: int | None = None,
        end_epoch: int | None = None,
        start_step: int | None = None,
        end_step: int | None = None,
        every_n_steps: int | None = None,
        schedule: Callable[[float], float] | str | None = None,
        module: str | None = None,
        shrink_at_target: bool = False,
        penalty: float = 0.0,
        calibration_batches: int | None = None,
        distill: float = 0.0,
        rewind_epoch: int | None = None,
        verbose: bool = True,
    ) -> None:
        given = locals()
        self._options = Options.parse({name: given[name] for name in Options.__dataclass_fields__})
        self._ramp = Ramp(**{name: given[name] for name in Ramp.__dataclass_fields__})
        if not isinstance(module, str | None):
            raise TypeError(f"module is the name of a submodule, such as 'backbone'; got a {type(module).__name__}.")
        for name in ("penalty", "distill"):
            check_number(name, given[name], lambda value: value >= 0, "at least 0")
        for name in ("rewind_epoch", "calibration_batches"):
            if given[name] is not None:
                check_count(name, given[name], 0)
        if shrink_at_target and self._options.granularity != "channel":
            raise ValueError("shrink_at_target needs granularity='channel': no other changes a layer's shape.")
        if criterion_for(criterion, False).needs_calibration and not calibration_batches:
            raise ValueError(f"criterion={criterion!r} needs calibration_batches.")
        self._network = plain_name(module or "")
        self._shrink_at_target, self._penalty, self._distill = shrink_at_target, penalty, distill
        self._calibration_batches, self._rewind_epoch, self._verbose = calibration_batches, rewind_epoch, verbose
        method_is_open = (calibration_batches, criterion, scope, rewind_epoch) == (None,) * 4 and not penalty
        self._may_refit = method_is_open and self._ramp.is_default and self._options.granularity == "channel"
        self._patches = ExitStack()
        self._module: Callable[[], LightningModule | None] | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.history: list[dict[str, Any]] = []
        """Costs and metrics at the end of each epoch."""
        self._engine: Engine | None = None
        self._usage: Usage | None = None
        self._distillation: Distillation | None = None
        self._waiting: dict[str, Any] = {}  # the engine's part of a state, until there is an engine to take it
        self._origin: tuple[int, int] | None = None
        self._chosen_batches = 0
        self._validation_metrics: set[str] = set()
        self._earlier_metrics: dict[str, Tensor] = {}
        self._validated_in = self._scored_in = -1

    @property
    def pruner(self) -> Pruner:
        """The run's `Pruner`. It is built on the first training batch."""
        return EnginePruner(self._running)

    @property
    def _running(self) -> Engine:
        if self._engine is None:
            raise AttributeError(
                "The pruner is built on the first training batch, in the process that trains. "
                "To get a pruned model from a checkpoint, use prune_kit.load."
            )
        return self._engine

    @property
    def filter_sums(self) -> Any:
        """The latest [K, C] sums of |w| by layer name, computed at each epoch's start and at each event."""
        return {} if self._engine is None else self._engine.filter_sums

    @property
    def _refit_batches(self) -> int:
        return self._chosen_batches if self._may_refit else self._calibration_batches or 0

    def penalty(self) -> Tensor:
        """The group-sparsity term, to scale and add to a loss yourself. It traces with `fullgraph=True`."""
        return torch.zeros(()) if self._engine is None else self._engine.penalty()

    @property
    def state_key(self) -> str:
        return CALLBACK_KEY

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(
                f"The Trainer comes from {type(trainer).__module__.partition('.')[0]}, and PruningCallback is built on "
                "lightning.pytorch. The two don't mix: import Trainer and LightningModule from lightning.pytorch."
            )
        if self._module is not None and self._module() is not pl_module:
            self._start_afresh()
        self._module = weakref.ref(pl_module)
        if stage == "fit":
            ranks.check_strategy(
                trainer,
                {
                    "shrink_at_target": self._shrink_at_target,
                    "calibration_batches": self._calibration_batches,
                    "distill": self._distill,
                    "penalty": self._penalty,
                    "speedup": self._options.speedup,
                },
            )
            self._retire_engine()  # devices, wrappers and optimizers are about to change
            if trainer.global_step == 0:
                self._origin, self.history = None, []
            monitors.hold_early_stopping(trainer, self._on_target, self._patches)
        self._patches.enter_context(before_loading_weights(trainer, partial(self._fit_to_checkpoint, trainer)))
        complete_checkpoints(trainer, self._complete_checkpoint)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.close()
        if self._engine is not None:
            self._engine.follow(find_network(pl_module, self._network))  # SyncBatchNorm has been swapped back

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._patches.close()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        find_network(pl_module, self._network)
        self._ramp.check(trainer)
        if self._shrink_at_target:
            for optimizer in trainer.optimizers:
                check_sliceable(optimizer)
        if self._distill and len(trainer.optimizers) > 1:
            raise ValueError("distill needs a single optimizer: with several, it can't tell which loss to join.")
        if self._penalty or self._distill:
            self._patches.enter_context(loss_changed(trainer, partial(self._whole_loss, trainer)))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine is not None:
            self._advance(trainer, 0)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._engine is None:
            self._begin(trainer, batch)
        self._advance(trainer, batch_idx)

    def _begin(self, trainer: Trainer, batch: Any) -> None:
        self._usage = discover(trainer, self._network, batch)
        engine = self._build_engine(trainer.lightning_module)
        ranks.decide_once(trainer, engine, engine.time_ahead)
        for optimizer in trainer.optimizers:
            self._patches.callback(engine.attach(optimizer).remove)
        if self._distill:
            self._distillation = Distillation(trainer.lightning_module, self._network, self._usage.receiver)
            self._patches.enter_context(around(trainer, "training_step", self._distillation.watching))
            if "teacher" in self._waiting:
                self._distillation.make_teacher(engine, self._waiting["teacher"])
        if self._may_refit and not (trainer.global_step or engine.progress or engine.sharded):
            self._chosen_batches = trainer.strategy.broadcast(
                default_batches(trainer, len(engine.strategy.layers), batch)
            )
        self._engine, self._waiting, self._scored_in = engine, {}, -1
        self._origin = self._origin or (trainer.current_epoch, trainer.global_step)

    def _build_engine(self, module: LightningModule) -> Engine:
        assert self._usage is not None
        network, state = find_network(module, self._network), self._waiting.get("pruner")
        analysed = network
        if state and state["shrunk"]:
            resizing.widen(analysed := plain_copy(network), state)
        example = self._usage.timed if self._options.speedup else self._usage.traced
        engine = Engine(analysed, example, self._options)
        if state:
            engine.load_state_dict(state)
        engine.follow(network)
        return engine

    def _advance(self, trainer: Trainer, batch_index: int) -> None:
        engine = self._running
        assert self._origin is not None
        if engine.progress < 1:
            monitors.forget_scores(trainer)
            if (
                self._rewind_epoch is not None
                and not engine.has_snapshot
                and trainer.current_epoch >= self._rewind_epoch
            ):
                engine.snapshot()
            progress = self._ramp.progress(trainer, self._origin, batch_index, refits=self._refit_batches > 0)
            if progress > engine.progress and engine.can_score():
                self._prune(trainer, progress)
        if self._shrink_at_target and engine.progress == 1 and not engine.shrunk:
            engine.shrink_in_place()
            resizing.cut_averages(trainer, self._network, engine.state_dict())
            ranks.rewrap(trainer)
        if self._scored_in != trainer.current_epoch:
            engine.step(engine.progress)
            self._scored_in = trainer.current_epoch

    def _prune(self, trainer: Trainer, progress: float) -> None:
        engine = self._running
        if self._distillation and self._distillation.teacher is None:
            self._distillation.make_teacher(engine, None)
        try:
            ranks.decide_once(trainer, engine, partial(self._step, trainer, progress))
        except Exception as error:
            if not (self._may_refit and self._chosen_batches):
                raise
            self._chosen_batches = 0  # nobody asked for the refit, so it must not end the run
            rank_zero_warn(f"The model could not be refitted, so it is pruned on the ramp: {first_line(error)}")
            return
        if self._refit_batches:
            rank_zero_info(f"Pruned {progress:.0%} of the way, and refitted on {self._refit_batches} batches.")
            ranks.share_weights(trainer, find_network(trainer.lightning_module, self._network))
        self._scored_in = trainer.current_epoch
        if self._rewind_epoch is not None and engine.has_snapshot:
            engine.rewind()
        for tensors in averaged_tensors(trainer, self._network, engine.strategy.masked):
            engine.mask(tensors)

    def _step(self, trainer: Trainer, progress: float) -> None:
        assert self._usage is not None
        count = self._refit_batches
        self._running.step(progress, calibration=training_calls(trainer, self._usage, count) if count else None)

    def _whole_loss(self, trainer: Trainer, loss: Tensor) -> Tensor:
        if self._penalty and not self._on_target():
            loss = loss + self._penalty / trainer.accumulate_grad_batches * self.penalty()
        if self._distillation:
            with trainer.precision_plugin.forward_context():
                loss = loss + self._distill / trainer.accumulate_grad_batches * self._distillation.loss()
        return loss

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine is None or self._options.granularity == "channel":
            return
        own_clipping = not pl_module.automatic_optimization or is_overridden("configure_gradient_clipping", pl_module)
        if trainer.gradient_clip_val or own_clipping:
            self._engine.mask_gradients()

    def _on_target(self) -> bool:
        progress = self._engine.progress if self._engine else self._waiting.get("pruner", {}).get("progress")
        return progress == 1

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._earlier_metrics = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated_in = trainer.current_epoch
            self._validation_metrics = {
                name for name, value in trainer.callback_metrics.items() if value is not self._earlier_metrics.get(name)
            }

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine is not None:
            stale = () if self._validated_in == trainer.current_epoch else self._validation_metrics
            row = report.log_epoch(trainer, self._engine, stale)
            self.history = [earlier for earlier in self.history if earlier["epoch"] < row["epoch"]] + [row]

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine is None or self._usage is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        report.finish(trainer, self._engine, self._usage, self.history, self._verbose)

    def _engine_state(self) -> dict[str, Any]:
        if self._engine is None:
            return self._waiting
        state = {"pruner": self._engine.state_dict(), "summary": self._engine.summary()}
        if self._distillation and self._distillation.teacher is not None:
            state["teacher"] = dict(self._distillation.teacher.state_dict())
        return state

    def _retire_engine(self) -> None:
        self._waiting, self._engine, self._distillation = self._engine_state(), None, None

    def state_dict(self) -> dict[str, Any]:
        state = self._engine_state()
        return {
            "format_version": state.get("pruner", {}).get("format_version", 1),
            "module": self._network,
            "origin": self._origin,
            "history": list(self.history),
            "chosen_batches": self._chosen_batches,
            **state,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        self._origin, self.history = state_dict["origin"], list(state_dict["history"])
        self._chosen_batches = state_dict.get("chosen_batches", 0)
        self._waiting = {key: state_dict[key] for key in ("pruner", "summary", "teacher") if key in state_dict}
        if self._engine is not None and self._module is not None and (module := self._module()):
            self._engine = self._build_engine(module)

    def _check_state(self, state: dict[str, Any]) -> None:
        check_format(state, "The checkpoint's pruning state")
        if state["module"] != self._network:
            raise ValueError(f"The checkpoint was pruned with module={state['module'] or None!r}, so use that again.")

    def _fit_to_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get("callbacks", {}).get(CALLBACK_KEY)
        if state:
            self._check_state(state)
        find_network(trainer.lightning_module, self._network)
        now = self._engine_state().get("pruner")
        resizing.fit_to_checkpoint(trainer, self._network, now, state and state.get("pruner"))
        if not state:
            self._start_afresh()

    def _complete_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A weights-only checkpoint has no callback's state, and can't be shrunk without ours."""
        if "callbacks" not in checkpoint:
            state = self.state_dict()
            state.pop("teacher", None)
            if "pruner" in state:
                state["pruner"] = state["pruner"] | {"snapshot": None, "taylor": None}
            checkpoint["callbacks"] = {CALLBACK_KEY: state}

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one inside a copy of the module, holds no engine and nothing of the run."""
        live = {"_engine": None, "_usage": None, "_distillation": None, "_module": None, "_patches": ExitStack()}
        return {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")} | live
