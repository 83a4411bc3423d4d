"""Makes ModelCheckpoint and EarlyStopping count only the epochs that are on target."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from prune_kit.compat.lightning import early_stopping_held


def hold_early_stopping(trainer: Trainer, on_target: Callable[[], bool], patches: ExitStack) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, EarlyStopping):
            patches.enter_context(early_stopping_held(callback, lambda: not on_target()))


def forget_scores(trainer: Trainer) -> None:
    """Rank all earlier scores last. The ramp still gets its checkpoints, and each gives way to the next."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if not isinstance(callback, EarlyStopping | ModelCheckpoint):
            continue
        worst = torch.tensor(math.inf if callback.mode == "min" else -math.inf)
        if isinstance(callback, EarlyStopping):
            callback.best_score, callback.wait_count = worst, 0
        elif callback.best_model_score is not None:
            callback.best_k_models = dict.fromkeys(callback.best_k_models, worst)
            callback.best_model_score, callback.kth_value = None, worst
