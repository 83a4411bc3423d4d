"""Makes ModelCheckpoint and EarlyStopping count only the epochs that are on target."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from prune_kit.callbacks.record import Record
from prune_kit.compat.lightning import early_stopping_held, early_stopping_overruled


def hold_early_stopping(
    trainer: Trainer, on_target: Callable[[], bool], learning: Callable[[], Record | None], patches: ExitStack
) -> None:
    """While the cut waits for the model to learn, `learning` gives the record, and a stop ends that wait instead."""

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
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if not (isinstance(callback, ModelCheckpoint) or (stopping_too and isinstance(callback, EarlyStopping))):
            continue
        worst = torch.tensor(math.inf if callback.mode == "min" else -math.inf)
        if isinstance(callback, EarlyStopping):
            callback.best_score, callback.wait_count = worst, 0
        elif callback.best_model_score is not None:
            callback.best_k_models = dict.fromkeys(callback.best_k_models, worst)
            callback.best_model_score, callback.kth_value = None, worst


def warn_if_best_is_off_target(trainer: Trainer, saved_on_target: bool) -> None:
    for callback in trainer.checkpoint_callbacks:
        if not (isinstance(callback, ModelCheckpoint) and callback.best_model_path):
            continue
        if callback.best_model_score is None if callback.monitor else not saved_on_target:
            rank_zero_warn(
                f"The best checkpoint, {callback.best_model_path}, is from before the pruning target: none was "
                f"{'validated' if callback.monitor else 'saved'} after it. trainer.save_checkpoint saves the "
                "final model, which is on target."
            )
