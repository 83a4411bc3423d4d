"""Keeps ModelCheckpoint from deleting or overwriting the files of a dense run, or of one with another target."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from prune_kit.callbacks.monitors import savers, worst
from prune_kit.compat.lightning import may_overwrite
from prune_kit.compat.patching import wrapped
from prune_kit.storage.models import CALLBACK_KEY
from prune_kit.storage.paths import is_file, is_folder
from prune_kit.storage.reading import read

Target = tuple[str, float]


def forget_earlier_checkpoints(trainer: Trainer) -> None:
    """ModelCheckpoint deletes only the files that it lists, so take an earlier run's off its lists."""
    for saver in savers(trainer):
        saver.best_k_models, saver.best_model_score, saver.kth_value = {}, None, worst(saver.mode)
        saver.best_model_path = saver.kth_best_model_path = saver.last_model_path = ""


def avoid_earlier_names(trainer: Trainer, target: Target, patches: ExitStack) -> None:
    """A saver that would take such a file's name gets the next version of that name instead."""
    for saver in filter(may_overwrite, savers(trainer)):
        patches.callback(_Names(trainer, saver, target).close)


class _Names:
    """Stands between a saver and the names of its files until `close`, or until the saver has handled an exception."""

    def __init__(self, trainer: Trainer, saver: ModelCheckpoint, target: Target) -> None:
        self._trainer, self._saver, self._target = trainer, saver, target
        self._is_free = dict.fromkeys([*saver.best_k_models, saver.best_model_path, saver.last_model_path], True)
        self._agreed: Callable[[bool], bool] = trainer.strategy.broadcast
        self._patches = ExitStack()
        self._patches.enter_context(wrapped(saver, "format_checkpoint_name", self._name))
        self._patches.enter_context(wrapped(saver, "on_exception", self._on_exception))

    def close(self) -> None:
        self._patches.close()

    def _on_exception(self, hook: Callable[..., None], *args: Any) -> None:
        """Savers hear of an exception after every other callback, and may still write a file then."""
        self._agreed = bool  # the other ranks may never get here
        with self._patches:
            hook(*args)

    def _name(
        self, name: Callable[..., str], metrics: Any, filename: str | None = None, ver: int | None = None, **more: Any
    ) -> str:
        wanted = path = name(metrics, filename, ver, **more)
        # Only the first rank is sure to see the folder.
        while self._agreed(self._trainer.is_global_zero and not self._may_take(path)):
            ver = self._saver.STARTING_VERSION if ver is None else ver + 1
            path = name(metrics, filename, ver, **more)
        if path != wanted and path not in (self._saver.best_model_path, self._saver.last_model_path):
            rank_zero_warn(f"{wanted} is not from a run with this pruning target, so it stays. This run uses {path}.")
        return path

    def _may_take(self, path: str) -> bool:
        if path not in self._is_free:
            self._is_free[path] = not (is_file(path) or is_folder(path)) or _has_target(path, self._target)
        return self._is_free[path]


def _has_target(path: str, target: Target) -> bool:
    try:
        return read(path)["callbacks"][CALLBACK_KEY]["pruner"]["options"][target[0]] == target[1]
    except (OSError, ValueError, LookupError, TypeError):  # what can't be read may still be of value
        return False
