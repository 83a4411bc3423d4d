"""The callback: Lightning's hooks over a Pruner."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from prune_kit.callbacks import keeping, monitors, ranks, report
from prune_kit.callbacks.discovery import discover, find_network
from prune_kit.callbacks.length import is_stream
from prune_kit.callbacks.ramp import Ramp
from prune_kit.callbacks.record import Record
from prune_kit.callbacks.resizing import Resizer
from prune_kit.callbacks.run import Run
from prune_kit.callbacks.saving import complete_checkpoints
from prune_kit.callbacks.settings import Settings, with_layer_types
from prune_kit.compat.lightning import around, before_loading_weights, loss_changed
from prune_kit.compat.patching import wrapped
from prune_kit.model.naming import plain_name
from prune_kit.options import Options
from prune_kit.pruner import EnginePruner, Pruner
from prune_kit.runtimes.runtime import Runtime
from prune_kit.storage.models import CALLBACK_KEY, FORMAT_VERSION, check_format
from prune_kit.surgery.plan import Plan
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
        scope: Whether each layer loses the same fraction (layer), or all compete (global).
        ignore: Name globs or types of modules to leave whole.
        round_to: Keep widths at multiples of this.
        min_channels: The least that any layer keeps.
        max_sparsity: The most that a layer may lose, for all layers or by glob.
        runtime: How speedup is timed: eager, cuda_graph, compile, onnxruntime, a function or a Runtime.
        dimensions: What may be cut: all, or a list out of channels, heads, blocks, resolution and upsampling.
        recover: Steps of label-free distillation after each refit. By default none: training follows.
        task: What the outputs mean: classification, segmentation, detection, tokens, embedding or regression.
            Also a dict of those by output name, or a loss function. By default it is inferred.
        effort: How much work a refit may take: quick, normal or thorough.
        portable: Make only cuts that a Hugging Face config can describe, so that plain transformers opens the result.
        start_epoch: The epoch at whose start pruning begins.
        end_epoch: The epoch from whose start the target holds.
        start_step: As start_epoch, in optimizer steps.
        end_step: As end_epoch, in optimizer steps.
        every_n_steps: Steps between two pruning events.
        schedule: cubic, linear, one_shot, or a function from the ramp's elapsed fraction to the target's fraction.
        module: Name of the submodule to prune. By default, all that trains.
        shrink_at_target: Cut the live model once the target is reached, so that the rest of the run is faster.
        penalty: Weight of a group-sparsity term that is added to the loss until the target is reached.
        calibration_batches: Training batches on which each event refits the weights that stay. By default,
            pretrained weights get one such event, and random ones the ramp.
        distill: Weight of a loss term that follows the model as it was before the first event.
        rewind_epoch: After each event, put the kept weights back to what they were at the start of this epoch.
        verbose: Print a before/after table at the end.

    Raises:
        ValueError: If an option is invalid. A target that is out of reach is refused on the first training batch.
        TypeError: If an option has the wrong type.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from prune_kit.callbacks import PruningCallback
        >>> from prune_kit.recipes import Digits, ImageClassifier
        >>> module = ImageClassifier(arch="shufflenet_v2_x0_5", num_classes=10, image_shape=(1, 8, 8))
        >>> pruning = PruningCallback(sparsity=0.5, granularity="weight", end_step=1, verbose=False)
        >>> trainer = Trainer(max_steps=2, callbacks=[pruning], enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(module, Digits())
        >>> pruning.on_target
        True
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
        runtime: dict[str, Any] | Callable[..., float] | str | Runtime = "eager",
        dimensions: list[str] | str | None = None,
        recover: int | None = None,
        task: Callable[..., Tensor] | dict[Any, Any] | str | None = None,
        effort: str = "normal",
        portable: bool = False,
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
        if not isinstance(module, str | None):
            raise TypeError(f"module is the name of a submodule, such as 'backbone'; got a {type(module).__name__}.")
        given = with_layer_types(dict(locals(), network=plain_name(module or "")))
        given["options"] = Options.parse({name: given[name] for name in Options.__dataclass_fields__})
        given["ramp"] = Ramp(**{name: given[name] for name in Ramp.__dataclass_fields__})
        self._settings = Settings(**{name: given[name] for name in Settings.__dataclass_fields__})
        self._patches, self._saver_patches = ExitStack(), ExitStack()
        self._module: Callable[[], LightningModule | None] | None = None
        self._resizer = Resizer(self._settings.network)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._record = Record()
        self._run: Run | None = None
        self._earlier_run: Run | None = None  # that of the last fit, until this one has its own
        self._waiting: dict[str, Any] = {}  # the run's part of a state, until there is a run to take it
        self._earlier_metrics: dict[str, Tensor] = {}
        self._validation_metrics: set[str] = set()
        self._validated_in = -1
        self._saved_on_target = False
        self._checked: tuple[float, str | None] = (0.0, None)  # a progress, and the fault of its cut

    @property
    def history(self) -> list[dict[str, Any]]:
        """Costs and metrics at the end of each epoch."""
        return self._record.history

    @property
    def pruner(self) -> Pruner:
        """The run's `Pruner`. It is built on the first training batch."""
        if self._run is None:
            raise AttributeError(
                "The pruner is built on the first training batch, in the process that trains. "
                "To get a pruned model from a checkpoint, use prune_kit.load."
            )
        return EnginePruner(self._run.engine)

    @property
    def on_target(self) -> bool:
        """Whether the model has reached this callback's target."""
        return not self._settings.cuts or (self._progress == 1 and not self._has_new_target)

    @property
    def _has_new_target(self) -> bool:
        """Whether the model comes from a dense run, or from one with another target."""
        name, value = self._settings.options.target
        return self._run is None and self._waiting.get("pruner", {}).get("options", {}).get(name) != value

    @property
    def filter_sums(self) -> Any:
        """The latest [K, C] sums of |w| by layer name, computed at each epoch's start and at each event."""
        return {} if self._run is None else self._run.engine.scorer.filter_sums

    def penalty(self) -> Tensor:
        """Compute the group-lasso term. It traces with `fullgraph=True`.

        Returns:
            A scalar to scale and add to a loss yourself. It is zero before the first training batch.
        """
        return torch.zeros(()) if self._run is None else self._run.engine.penalty()

    @property
    def state_key(self) -> str:
        return CALLBACK_KEY

    @property
    def _progress(self) -> float:
        return self._run.engine.progress if self._run else self._waiting.get("pruner", {}).get("progress", 0.0)

    def _while_learning(self) -> Record | None:
        return self._record if self._run and self._run.is_learning else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(
                f"The Trainer comes from {type(trainer).__module__.partition('.')[0]}, and PruningCallback is built on "
                "lightning.pytorch. The two don't mix: import Trainer and LightningModule from lightning.pytorch."
            )
        if self._module is not None and self._module() is not pl_module:
            self._resizer = Resizer(self._settings.network)
            self._start_afresh()
        self._module = weakref.ref(pl_module)
        if stage == "fit":
            ranks.check_strategy(trainer, self._settings)
            # Devices, wrappers and optimizers are about to change.
            self._waiting, self._earlier_run, self._run = self._run_state(), self._run or self._earlier_run, None
            if trainer.global_step == 0:
                self._record.start_again()
            monitors.hold_early_stopping(trainer, lambda: self.on_target, self._while_learning, self._patches)
            all_modules = partial(self._resizer.all_modules_back, pl_module)
            self._patches.enter_context(around(trainer, "setup_optimizers", all_modules))
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, BaseFinetuning):  # on resuming, it rebuilds the optimizers' groups by name
                    hook = wrapped(callback, "on_fit_start", lambda start, *args: all_modules()(start)(*args))
                    self._patches.enter_context(hook)
        self._patches.enter_context(before_loading_weights(trainer, partial(self._fit_to_checkpoint, trainer)))
        complete_checkpoints(trainer, self._complete_checkpoint)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._saver_patches.close()
        self._patches.close()
        if self._earlier_run is not None:  # this fit had nothing to train, but may have loaded a checkpoint
            self._run, self._earlier_run = self._earlier_run, None
            self._run.reload(self._record, self._waiting)
        if self._run is not None:  # SyncBatchNorm was swapped back
            self._run.engine.live.follow(find_network(pl_module, self._settings.network))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._patches.close()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        settings = self._settings
        find_network(pl_module, settings.network)
        if not settings.cuts:
            return
        # This comes before the checks, since ModelCheckpoint may save when one of them raises.
        if self._has_new_target:
            keeping.forget_earlier_checkpoints(trainer)
        keeping.avoid_earlier_names(trainer, settings.options.target, self._saver_patches)
        if not self.on_target:
            settings.ramp.check(trainer)
        if settings.reshaping:
            for optimizer in trainer.optimizers:
                check_sliceable(optimizer)
        if settings.distill and len(trainer.optimizers) > 1:
            raise ValueError("distill needs a single optimizer: with several, it can't tell which loss to join.")
        if settings.penalty or settings.distill:
            self._patches.enter_context(
                loss_changed(trainer, lambda loss: self._run.whole_loss(loss) if self._run else loss)
            )
        self._saved_on_target = self.on_target

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A stream may have run dry, and a cut with no training after it must not pass for the target.
        if self._run is not None and not is_stream(trainer):
            self._run.advance(0)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._run is None:
            usage = discover(trainer, self._settings.network, batch, batch_idx, self._record.twins)
            if not trainer.strategy.reduce_boolean_decision(usage is not None, all=True) or usage is None:
                return  # a step that is skipped shows nothing of the network
            run = Run(trainer, self._settings, usage, self._record, self._resizer, self._waiting)
            run.start(batch, self._patches)
            self._run, self._earlier_run, self._waiting = run, None, {}
        self._run.advance(batch_idx, batch)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is None or self._settings.options.granularity == "channel":
            return
        own_clipping = not pl_module.automatic_optimization or is_overridden("configure_gradient_clipping", pl_module)
        if trainer.gradient_clip_val or own_clipping:
            self._run.engine.mask_gradients()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._earlier_metrics = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        names = {
            name for name, value in trainer.callback_metrics.items() if value is not self._earlier_metrics.get(name)
        }
        if trainer.state.fn != "fit":
            if self._record.origin is None:
                self._record.scores["control"] = {"metrics": report.scalars(trainer, names)}
        elif not trainer.sanity_checking:
            if self._settings.cuts and self._run and self.on_target and "after" not in self._record.scores:
                monitors.forget_stale_scores(trainer, self._validation_metrics)
            self._validated_in, self._validation_metrics = trainer.current_epoch, names
            self._record.note_score(trainer.current_epoch, self._progress, report.scalars(trainer, names))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is None:
            return
        self._run.notice_averages()
        stale = () if self._validated_in == trainer.current_epoch else self._validation_metrics
        row = report.log_epoch(trainer, self._run.engine, stale)
        self._record.history = [earlier for earlier in self.history if earlier["epoch"] < row["epoch"]] + [row]
        if not trainer.enable_validation:
            self._record.note_score(row["epoch"], row["progress"], row["metrics"])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if not self.on_target:
            name, value = self._settings.options.target
            rank_zero_warn(
                f"Training ended short of the pruning target: {self._progress:.0%} of the way to {name}={value}. "
                + ("Resume the run, or end the ramp earlier." if self._run else "No training step ran the network.")
            )
        elif self._settings.cuts:
            monitors.warn_if_best_is_off_target(trainer, self._saved_on_target)
        if (run := self._run) is not None and (fault := run.ranks.on_first(partial(self._finish, run))):
            raise RuntimeError(f"{fault} The run's checkpoints hold the trained, masked model.")

    def _finish(self, run: Run) -> str | None:
        self._checked = self._progress, (fault := run.shrink_fault())
        if fault is None:
            report.show(run)
        return fault

    def _run_state(self) -> dict[str, Any]:
        return self._waiting if self._run is None else self._run.state_dict()

    def state_dict(self) -> dict[str, Any]:
        state = self._run_state()
        return {
            "format_version": FORMAT_VERSION,
            "module": self._settings.network,
            **self._record.state_dict(),
            **state,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        self._record, self._checked = Record.from_state(state_dict), (0.0, None)
        self._waiting = {key: state_dict[key] for key in ("pruner", "summary", "teacher", "tasks") if key in state_dict}
        if self._run is not None:
            self._run.reload(self._record, self._waiting)

    def _check_state(self, state: dict[str, Any]) -> None:
        check_format(state, "The checkpoint's pruning state")
        if state["module"] != self._settings.network:
            raise ValueError(f"The checkpoint was pruned with module={state['module'] or None!r}, so use that again.")

    def _fit_to_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        if state := checkpoint.get("callbacks", {}).get(CALLBACK_KEY) or {}:
            self._check_state(state)
        find_network(trainer.lightning_module, self._settings.network)
        self._resizer.undo(trainer, self._record.moving, self._run_state().get("pruner"))
        self._resizer.redo(trainer, state.get("moving", {}), state.get("pruner"))
        if not state:
            self._start_afresh()

    def _complete_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """`load` shrinks a checkpoint by our state, and has no data to check that cut on. So it is checked here."""
        self._saved_on_target = self.on_target
        if "callbacks" not in checkpoint:  # weights only
            state = self.state_dict()
            state.pop("teacher", None)
            if "pruner" in state:
                state["pruner"] = state["pruner"] | {"snapshot": None, "taylor": None}
            checkpoint["callbacks"] = {CALLBACK_KEY: state}
        if self._run is None or not (state := checkpoint["callbacks"].get(CALLBACK_KEY, {})).get("pruner"):
            return
        if self._checked[0] != self._progress:
            self._checked = self._progress, self._run.shrink_fault()
        if fault := self._checked[1]:
            rank_zero_warn(fault)
            state.update(fault=fault, pruner=state["pruner"] | {"cuts": Plan().state_dict()})

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one inside a copy of the module, holds no engine and nothing of the run."""
        live: dict[str, Any] = dict.fromkeys(("_run", "_earlier_run", "_module"))
        live |= {"_patches": ExitStack(), "_saver_patches": ExitStack(), "_resizer": Resizer(self._settings.network)}
        return {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")} | live
