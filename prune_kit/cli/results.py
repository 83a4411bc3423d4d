"""The files that a run leaves in its folder: its config, and the pruned model."""

import math
import os
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback
from torch import nn

from prune_kit.callbacks import PruningCallback
from prune_kit.cli.origins import Spec, instantiate, save_with_origin
from prune_kit.cli.outputs import Outputs
from prune_kit.model.copying import plain_copy
from prune_kit.model.naming import named_modules
from prune_kit.options import TARGETS
from prune_kit.storage.models import CALLBACK_KEY, load
from prune_kit.storage.paths import is_file, is_folder
from prune_kit.surgery.plan import module_edits
from prune_kit.surgery.tensors import dense_shapes


class SaveConfig(SaveConfigCallback):
    """Saves the run's config without replacing an earlier one, or an input, that is in the same folder."""

    def __init__(self, *args: Any, outputs: Outputs, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._outputs = outputs

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        path = _in_run_folder(trainer, self.config_filename)
        if trainer.is_global_zero:
            with self._outputs.writing(self._outputs.choose(path)) as temporary:
                self.parser.save(self.config, str(temporary), skip_none=False, multifile=False)


def checkpoints_for_best(callbacks: list[Callback]) -> list[ModelCheckpoint]:
    """The checkpoint callbacks to add so that the best epoch is saved, if only EarlyStopping monitors a metric."""
    savers = [each for each in callbacks if isinstance(each, ModelCheckpoint)]
    stopping = next((each for each in callbacks if isinstance(each, EarlyStopping) and each.strict), None)
    if stopping is None or any(saver.monitor for saver in savers):
        return []
    best = ModelCheckpoint(filename="best-{epoch}-{step}", monitor=stopping.monitor, mode=stopping.mode)
    return [best] if savers else [ModelCheckpoint(), best]


class _Best(NamedTuple):
    path: str
    metric: str
    score: float


class SavePruned(Callback):
    """Writes pruned.pt. It is a callback, so that it runs in the process that trained."""

    def __init__(self, pruning: PruningCallback, specs: dict[str, Spec | None], outputs: Outputs) -> None:
        self._pruning, self._specs, self._outputs = pruning, specs, outputs
        self._resumed_target: list[Any] | None = None
        self._resumed_saver: dict[str, Any] = {}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Remember the best score so far, which ModelCheckpoint forgets because a resumed run gets a new folder."""
        states, saver = checkpoint.get("callbacks", {}), _monitoring(trainer)
        pruner = states.get(CALLBACK_KEY, {}).get("pruner", {})
        if saver and pruner.get("progress") == 1:
            self._resumed_target, self._resumed_saver = _target(pruner), states.get(saver.state_key, {})

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trained, source = hasattr(self._pruning, "pruner"), trainer.ckpt_path
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        state = self._pruning.state_dict()
        if trainer.is_global_zero and source and not trained:
            print(f"No step ran after {source}, so it was not pruned further. To go on, raise --trainer.max_epochs.")
        if not (self._pruning.on_target and "pruner" in state):
            if trainer.is_global_zero:
                print("No pruned.pt was written, since the run ended short of the pruning target.")
            return
        # Every rank takes part in these: the folder is broadcast, and sharded weights are gathered.
        path = _in_run_folder(trainer, "pruned.pt")
        best = trainer.strategy.broadcast(self._best(trainer, state["pruner"]))
        if best or not trained:
            module = self._unpruned(pl_module)
        else:
            network = named_modules(pl_module)[state["module"]]
            module = plain_copy(pl_module, {id(network): self._pruning.pruner.shrink()})
        if not trainer.is_global_zero:
            return
        if best or not trained:
            load(module, best.path if best else str(source))
        with self._outputs.writing(path := self._outputs.choose(path)) as temporary:
            save_with_origin(module, self._specs, temporary)
        if best:
            print(f"The best epoch on target has {best.metric} {best.score:.4f}, and is taken from {best.path}.")
        print(f"Wrote {path}")

    def _best(self, trainer: Trainer, pruner: dict[str, Any]) -> _Best | None:
        if (saver := _monitoring(trainer)) is None:
            return None
        states = [saver.state_dict(), *[self._resumed_saver] * (self._resumed_target == _target(pruner))]
        found = [
            _Best(path, str(saver.monitor), float(score))
            for state in states
            # An epoch from before the target has no score, or an infinite one.
            if (score := state.get("best_model_score")) is not None and math.isfinite(score)
            if is_file(path := state["best_model_path"]) or is_folder(path)
        ]
        return (min if saver.mode == "min" else max)(found, key=lambda best: best.score, default=None)

    def _unpruned(self, module: LightningModule) -> nn.Module:
        """A full-size model for `load`. A copy is best, since it has the layers of `setup` or `configure_model`."""
        if (spec := self._specs["model"]) and (dense_shapes(module) or module_edits(module).edits):
            return instantiate(LightningModule, spec)
        return plain_copy(module)


def _monitoring(trainer: Trainer) -> ModelCheckpoint | None:
    savers = (each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint))
    return next((saver for saver in savers if saver.monitor and saver.save_top_k), None)


def _target(pruner: dict[str, Any]) -> list[Any]:
    return [pruner["options"].get(name) for name in TARGETS]


def _in_run_folder(trainer: Trainer, name: str) -> str:
    return os.path.join(trainer.log_dir or trainer.default_root_dir, name)
