"""Lets the callback see every checkpoint that a trainer writes. Weights-only ones pass no callback's hook."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy

from prune_kit.compat.lightning import before_saving_shards

Complete = Callable[[dict[str, Any]], None]


class Completing(CheckpointIO):
    """A plugin in front of the trainer's own, which calls `complete` on a checkpoint before it is written."""

    def __init__(self, inner: Any, complete: Complete) -> None:
        self.inner, self.complete = inner, complete

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self.complete(checkpoint)
        self.inner.save_checkpoint(checkpoint, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.inner.load_checkpoint(*args, **kwargs)

    def remove_checkpoint(self, path: Any) -> None:
        self.inner.remove_checkpoint(path)

    def teardown(self) -> None:
        self.inner.teardown()


def complete_checkpoints(trainer: Trainer, complete: Complete) -> None:
    """This lasts as long as the trainer does, since checkpoints are also saved after the run."""
    strategy = trainer.strategy
    if isinstance(strategy, ModelParallelStrategy):
        before_saving_shards(strategy, complete)
    elif isinstance(strategy.checkpoint_io, Completing):
        strategy.checkpoint_io.complete = complete
    else:
        strategy.checkpoint_io = Completing(strategy.checkpoint_io, complete)
