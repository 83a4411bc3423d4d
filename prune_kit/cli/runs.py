"""fit, validate and test: LightningCLI with our recipes as its defaults, and a `pruning` section."""

import argparse
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parameter import is_lazy

from prune_kit.callbacks import PruningCallback
from prune_kit.callbacks.length import time_limits
from prune_kit.callbacks.refitting import have_learnt
from prune_kit.cli.config import Parser, import_callables
from prune_kit.cli.counting import PrintSamples
from prune_kit.cli.origins import (
    CLASSIFIER,
    DEFAULTS,
    HUB_MODEL,
    Spec,
    no_builtin_model,
    parse_section,
    recorded_specs,
)
from prune_kit.cli.outputs import Outputs
from prune_kit.cli.pairing import fit_to_data
from prune_kit.cli.results import SaveConfig, SavePruned, checkpoints_for_best
from prune_kit.options import TARGETS
from prune_kit.storage.models import CALLBACK_KEY, load
from prune_kit.storage.paths import is_file
from prune_kit.storage.reading import read

_DEFAULT_EPOCHS = 6
_DEFAULT_KEEP_MACS = 0.5
# For random weights: late enough that the table has a score from before the cut.
_DEMO_RAMP = {"start_epoch": 2, "end_epoch": 4}


def run(verb: str, args: list[str]) -> None:
    _Runs(verb, args)


class _Runs(LightningCLI):
    def __init__(self, verb: str, args: list[str]) -> None:
        self._verb, self._args = verb, args
        self._recorded = _recorded_in_checkpoint(args)
        super().__init__(
            parser_class=Parser,
            parser_kwargs={"prog": "prune-kit"},
            trainer_defaults={"log_every_n_steps": 10},
            save_config_callback=SaveConfig,
            seed_everything_default=0,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self._verb: LightningCLI.subcommands()[self._verb] | {"weights_only"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(PruningCallback, "pruning", instantiate=False)
        parser.set_defaults(DEFAULTS | self._recorded)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args([self._verb, *self._args])

    def _parse_ckpt_path(self) -> None:
        """Do nothing: Lightning would import any class that a checkpoint names. Our recipes become parser defaults."""

    def before_instantiate_classes(self) -> None:
        config = self.config[self._verb]
        if config.model is None:
            raise ValueError("The model section is empty. Remove it, or give it a class_path.")
        if config.model.class_path == HUB_MODEL:
            raise ValueError(
                f"{self._verb} needs labels, which only an image classifier or a LightningModule of your own can use. "
                "Give this model to prune, search or export."
            )
        if config.data is None and config.model.class_path == CLASSIFIER:
            config.data = parse_section("data")
        fit_to_data(config.model, config.data, new_head=self._verb == "fit")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config[self._verb]
        given = self._get(self.config_init, "trainer.callbacks") or []
        given = given if isinstance(given, list) else [given]
        presets = [callback for callback in given if isinstance(callback, PruningCallback)]
        callbacks = [callback for callback in given if callback not in presets]
        outputs = self.save_config_kwargs["outputs"] = Outputs(self._args, config.as_dict())
        if self._verb != "fit" or not config.pruning or config.pruning.verbose:
            callbacks.append(PrintSamples())
        if self._verb == "fit":
            length = self._default_length(callbacks)
            is_demo = length == {"max_epochs": _DEFAULT_EPOCHS}
            pruning = self._preset(presets) if presets else self._from_section(is_demo)
            if config.trainer.enable_checkpointing is not False and not config.trainer.barebones:
                callbacks += checkpoints_for_best(callbacks)
            callbacks += [pruning, SavePruned(pruning, {part: _as_spec(config[part]) for part in DEFAULTS}, outputs)]
            if length.get("max_epochs") == -1:
                callbacks.append(_StopAtMinimum())
            elif length:
                config.trainer.max_epochs = length["max_epochs"]  # so that the saved config shows it
            kwargs |= length
        return super().instantiate_trainer(**kwargs, callbacks=callbacks)

    def _default_length(self, callbacks: list[Callback]) -> dict[str, int]:
        """The Trainer's limits, for a run to which the user gave no end."""
        given = self.config.fit.trainer
        if given.max_epochs is not None or given.max_steps != -1 or given.max_time or time_limits(callbacks):
            return {}
        if (given.min_epochs or given.min_steps) and any(isinstance(each, EarlyStopping) for each in callbacks):
            return {}
        epochs = max(_DEFAULT_EPOCHS, given.min_epochs or 0)
        return {"max_epochs": -1, "min_epochs": epochs} if given.min_steps else {"max_epochs": epochs}

    def _preset(self, presets: list[PruningCallback]) -> PruningCallback:
        if len(presets) > 1:
            raise ValueError(f"trainer.callbacks holds {len(presets)} PruningCallbacks. Stack only one preset.")
        if flag := next((arg for arg in self._args if arg.startswith("--pruning")), None):
            raise ValueError(
                f"{flag} would be ignored: a preset's PruningCallback replaces the pruning section. "
                f"Write {flag.replace('--pruning', '--trainer.callbacks')} right after the preset instead."
            )
        config, unset = self.config.fit, self._parser("fit").get_defaults().pruning
        if config.pruning != unset:
            rank_zero_info("The PruningCallback in trainer.callbacks replaces the pruning section.")
            config.pruning = unset
        return presets[0]

    def _from_section(self, is_demo: bool) -> PruningCallback:
        config, unset = self.config.fit, self._parser("fit").get_defaults().pruning
        config.pruning = config.pruning or unset.clone()
        if is_demo and config.pruning == unset and not self._is_pretrained(config.ckpt_path):
            config.pruning.update(Namespace(_DEMO_RAMP))
        if config.pruning.granularity == "channel" and all(config.pruning[key] is None for key in TARGETS):
            self._check_default_target_fits(config.ckpt_path)
            config.pruning.keep_macs = _DEFAULT_KEEP_MACS
        return PruningCallback(**import_callables(config.pruning.as_dict()))

    def _is_pretrained(self, path: str | None) -> bool:
        if not (path and is_file(path)):
            return have_learnt(weight for weight in self.model.parameters() if not is_lazy(weight) and weight.ndim > 1)
        saved = read(path)
        return "optimizer_states" not in saved or bool(saved["callbacks"].get(CALLBACK_KEY, {}).get("chosen_batches"))

    @staticmethod
    def _check_default_target_fits(path: str | None) -> None:
        if not (path and is_file(path)):
            return
        saved = read(path).get("callbacks", {}).get(CALLBACK_KEY, {}).get("pruner", {}).get("options", {})
        if saved.get("keep_macs") != _DEFAULT_KEEP_MACS:
            raise ValueError(
                f"Training on from {path} needs a target. Pass its run's config.yaml with --config, or an option "
                "such as --pruning.keep_macs 0.5 (1 prunes no further)."
            )

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        kwargs = super()._prepare_subcommand_kwargs(subcommand)
        loader = {"fit": "train", "validate": "val", "test": "test"}[subcommand] + "_dataloader"
        if self.datamodule is None and not is_overridden(loader, self.model):
            raise ValueError(f"The model has no {loader} of its own, so name the data with --data CLASS_PATH.")
        path = kwargs["ckpt_path"]
        if path and subcommand != "fit":
            self._load(kwargs.pop("ckpt_path"))  # unlike the Trainer, this shrinks the model, and takes a saved file
        elif path and is_file(path) and "optimizer_states" not in read(path):
            rank_zero_info(f"{path} holds only weights, so a new run starts from them.")
            self._load(kwargs.pop("ckpt_path"))
        return kwargs | {"weights_only": True}

    def _load(self, path: str) -> None:
        try:
            load(self.model, path)
        except ValueError as error:
            if self.config[self._verb].model.class_path == CLASSIFIER and not self._recorded:
                raise ValueError(f"{error}\n{no_builtin_model(path)} Pass the run's config with --config.") from error
            raise


class _StopAtMinimum(Callback):
    """Ends the run once min_epochs and min_steps are both met. Lightning delays a stop request until then."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = True


def _recorded_in_checkpoint(args: list[str]) -> dict[str, Spec]:
    scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    scout.add_argument("--ckpt_path", nargs="?")
    path = scout.parse_known_args(args)[0].ckpt_path
    specs = recorded_specs(read(path)) if path and is_file(path) else {}
    return specs if specs.get("model", {}).get("class_path") in (CLASSIFIER, HUB_MODEL) else {}


def _as_spec(section: Namespace | None) -> Spec | None:
    return None if section is None else section.as_dict()
