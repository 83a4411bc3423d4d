"""Makes ModelCheckpoint, EarlyStopping and ReduceLROnPlateau count only the epochs that are on target."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from prune_kit.callbacks.record import Record
from prune_kit.compat.lightning import early_stopping_held, early_stopping_overruled, restart_plateau


def hold_early_stopping(
    trainer: Trainer, on_target: Callable[[], bool], learning: Callable[[], Record | None], patches: ExitStack
) -> None:
    """Pause EarlyStopping until the target. If the cut is waiting for `learning`, a stop triggers the cut instead."""

    def overrules(stops: bool) -> bool:
        if record := learning():
            record.has_converged |= trainer.strategy.reduce_boolean_decision(stops, all=False)
        return record is not None

    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, EarlyStopping):
            patches.enter_context(early_stopping_held(callback, lambda: not (on_target() or learning())))
            patches.enter_context(early_stopping_overruled(callback, overrules))


def forget_scores(trainer: Trainer, *, stopping_too: bool) -> None:
    """Rank all earlier scores last. The ramp still gets its checkpoints, and each gives way to the next."""
    for saver in savers(trainer):
        _rank_last(saver)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if stopping_too and isinstance(callback, EarlyStopping):
            callback.best_score, callback.wait_count = worst(callback.mode), 0
    for owner in (trainer.lightning_module, *(config.scheduler for config in trainer.lr_scheduler_configs)):
        _restart_plateaus(owner)


def forget_stale_scores(trainer: Trainer, metrics: Collection[str]) -> None:
    """Until the first validation on target, whatever reads these metrics gets their values from before the cut."""
    for saver in savers(trainer):
        if saver.monitor in metrics:
            _rank_last(saver)
    for config in trainer.lr_scheduler_configs:
        if config.monitor in metrics:
            _restart_plateaus(config.scheduler)


def _restart_plateaus(owner: object) -> None:
    """Reset each ReduceLROnPlateau, also one inside another scheduler or one that the module steps itself."""
    for each in (owner, *vars(owner).values()):
        if isinstance(each, ReduceLROnPlateau):
            restart_plateau(each)


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def worst(mode: str) -> Tensor:
    return torch.tensor(math.inf if mode == "min" else -math.inf)


def _rank_last(saver: ModelCheckpoint) -> None:
    if saver.best_model_score is not None:
        saver.best_k_models = dict.fromkeys(saver.best_k_models, worst(saver.mode))
        saver.best_model_score, saver.kth_value = None, worst(saver.mode)


def warn_if_best_is_off_target(trainer: Trainer, saved_on_target: bool) -> None:
    for callback in savers(trainer):
        if not callback.best_model_path:
            continue
        if callback.best_model_score is None if callback.monitor else not saved_on_target:
            rank_zero_warn(
                f"The best checkpoint, {callback.best_model_path}, is from before the pruning target: none was "
                f"{'validated' if callback.monitor else 'saved'} after it. trainer.save_checkpoint saves the "
                "final model, which is on target."
            )
