"""fit, validate and test: LightningCLI with our recipes as its defaults, and a `pruning` section."""

import argparse
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.model_helpers import is_overridden

from prune_kit.callbacks import PruningCallback
from prune_kit.checkpoints import load, read
from prune_kit.cli.config import Parser, import_callables
from prune_kit.cli.origins import (
    CLASSIFIER,
    DIGITS,
    Spec,
    fit_to_data,
    no_builtin_model,
    recorded_specs,
    save_with_origin,
)
from prune_kit.options import TARGETS

_DEFAULT_EPOCHS = 8
_DEFAULT_KEEP_MACS = 0.5


def run(verb: str, args: list[str]) -> None:
    _Runs(verb, args)


class _Runs(LightningCLI):
    def __init__(self, verb: str, args: list[str]) -> None:
        self._verb, self._args = verb, args
        super().__init__(
            parser_class=Parser,
            parser_kwargs={"prog": "prune-kit"},
            trainer_defaults={"log_every_n_steps": 10},
            save_config_kwargs={"overwrite": True},
            seed_everything_default=0,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self._verb: LightningCLI.subcommands()[self._verb] | {"weights_only"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(PruningCallback, "pruning", instantiate=False)
        self._recorded = _recorded_in_checkpoint(self._args)
        parser.set_defaults({"model": {"class_path": CLASSIFIER}, "data": {"class_path": DIGITS}} | self._recorded)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args([self._verb, *self._args])

    def _parse_ckpt_path(self) -> None:
        """Lightning would import whatever class a checkpoint names. Ours reach the parser as defaults instead."""

    def before_instantiate_classes(self) -> None:
        config, defaults = self.config[self._verb], self._parser(self._verb).get_defaults()
        if config.model is None:
            raise ValueError("The model section is empty. Remove it, or give it a class_path.")
        if config.data == defaults.data and config.model.class_path != CLASSIFIER and not self._recorded:
            config.data = None  # the digits are no default for someone else's module
        if self._verb == "fit" and config.trainer.max_epochs is None and config.trainer.max_steps == -1:
            config.trainer.max_epochs = _DEFAULT_EPOCHS
        fit_to_data(config.model, _as_spec(config.data))
        config.pruning = config.pruning or defaults.pruning
        self._pruning_is_set = config.pruning != defaults.pruning

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config[self._verb]
        given = self._get(self.config_init, "trainer.callbacks") or []
        callbacks = given if isinstance(given, list) else [given]
        listed = [callback for callback in callbacks if isinstance(callback, PruningCallback)]
        if len(listed) + self._pruning_is_set > 1:
            raise ValueError(
                "Pruning is set more than once. Use either the pruning section or one PruningCallback in "
                "trainer.callbacks, which is what a preset from callbacks/ adds."
            )
        others = [callback for callback in callbacks if callback not in listed]
        if self._verb != "fit":
            return super().instantiate_trainer(**kwargs, callbacks=others)
        if not listed:
            if config.pruning.granularity == "channel" and all(config.pruning[key] is None for key in TARGETS):
                config.pruning.keep_macs = _DEFAULT_KEEP_MACS
            listed = [PruningCallback(**import_callables(config.pruning.as_dict()))]
        saver = _SavePruned(listed[0], {part: _as_spec(config[part]) for part in ("model", "data")})
        return super().instantiate_trainer(**kwargs, callbacks=[*others, *listed, saver])

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        kwargs = super()._prepare_subcommand_kwargs(subcommand)
        loader = {"fit": "train", "validate": "val", "test": "test"}[subcommand] + "_dataloader"
        if self.datamodule is None and not is_overridden(loader, self.model):
            raise ValueError(f"The model has no {loader} of its own, so name the data with --data CLASS_PATH.")
        if path := kwargs["ckpt_path"]:
            if subcommand != "fit":
                # Unlike the Trainer, this shrinks the model, and takes a saved file too.
                self._load(kwargs.pop("ckpt_path"))
            elif Path(path).is_file() and "optimizer_states" not in read(path):
                raise ValueError(f"{path} holds only weights, so training can't resume from it. Give a .ckpt file.")
        return kwargs | {"weights_only": True}

    def _load(self, path: str) -> None:
        try:
            load(self.model, path)
        except ValueError as error:
            if self.config[self._verb].model.class_path == CLASSIFIER and not self._recorded:
                raise ValueError(f"{error}\n{no_builtin_model(path)} Pass the run's config with --config.") from error
            raise


class _SavePruned(Callback):
    """A callback, so that it runs in the process that trained."""

    def __init__(self, pruning: PruningCallback, specs: dict[str, Spec | None]) -> None:
        self._pruning, self._specs = pruning, specs

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        path = Path(trainer.log_dir or trainer.default_root_dir, "pruned.pt")
        if trainer.is_global_zero and not trainer.fast_dev_run and hasattr(self._pruning, "pruner"):
            save_with_origin(self._pruning.pruner.shrink(), self._specs, path)
            print(f"Wrote {path}")


def _recorded_in_checkpoint(args: list[str]) -> dict[str, Spec]:
    scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    scout.add_argument("--ckpt_path", nargs="?")
    path = scout.parse_known_args(args)[0].ckpt_path
    specs = recorded_specs(read(path)) if path and Path(path).is_file() else {}
    return specs if specs.get("model", {}).get("class_path") == CLASSIFIER else {}


def _as_spec(section: Namespace | None) -> Spec | None:
    return None if section is None else section.as_dict()
