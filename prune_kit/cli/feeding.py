"""Feeds a model as `fit` does: through the data's hooks, at the run's precision, with what training_step passes on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.utils.data import DataLoader

from prune_kit.calibration.calls import as_call
from prune_kit.callbacks.discovery import Usage, arguments_of, discover
from prune_kit.callbacks.dry_run import Step, copied, transferred
from prune_kit.compat.lightning import attach
from prune_kit.compat.patching import replaced
from prune_kit.compat.pytorch import tree_map_only
from prune_kit.model.copying import plain_copy, scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.naming import named_modules, relative_name
from prune_kit.model.nested import is_images, tensors_in
from prune_kit.model.padding import parameter_names
from prune_kit.model.samples import is_image_list, rows_of
from prune_kit.recipes import HubModel, ImageClassifier, ImageFolder
from prune_kit.recipes.order import spread_loader

_TARGET_NAMES = ("label", "labels", "target", "targets")  # a forward may take these, to return a loss
_BATCHES_TRIED = 8  # training_step may skip some


def new_trainer(device: torch.device, precision: Any, **options: Any) -> Trainer:
    """A Trainer that writes and prints nothing."""
    return Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        precision=precision,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        **options,
    )


def spread_loaders(loaders: Any) -> Any:
    return tree_map_only(DataLoader, spread_loader, loaders)


class Feed:
    """Gives the training data of `whole` as inputs of its submodule `network`. It runs only copies of the model."""

    def __init__(self, whole: nn.Module, network: str, data: LightningDataModule | None, trainer: Trainer) -> None:
        self._trainer, self._data, self._name = trainer, data, network
        self._network = named_modules(whole)[network]
        has_hooks = isinstance(whole, LightningModule) and type(whole) not in (ImageClassifier, HubModel)
        is_recipe = isinstance(whole, LightningModule) and not has_hooks and network
        self._outer = whole.get_submodule("network") if is_recipe else whole
        module = plain_copy(whole) if has_hooks else LightningModule()
        self._module: Any = trainer.precision_plugin.convert_module(module)
        trainer.state.fn, trainer.training = TrainerFn.FITTING, True

    def calls(self, count: int | None = None) -> Iterator[Any]:
        """The first `count` batches or all, read as they are needed, and spread over the whole of the data."""
        take = self._batch_to_call[0]
        return islice((call for batch in self.batches() if (call := take(batch)) is not None), count)

    def example(self, given: Example | None) -> Example:
        """The `given` call or the first batch's, with the training-only call and the modules outside the network."""
        example, usage = given or self._batch_to_call[1], self._start[1]
        if (
            given
            and is_image_list(next(iter(self._batch_to_call[1].args), None))
            and all(map(is_images, given.args or [0]))
        ):
            example = _as_list(given)
        return replace(example, training=usage.traced.training, outside=usage.traced.outside) if usage else example

    def batches(self, stage: str = "train") -> Iterator[Any]:
        """The batches in the form in which training_step or validation_step gets them."""
        trainer, owners = self._trainer, [owner for owner in (self._data, self._module) if owner is not None]
        attach(trainer, self._module, self._data)
        for owner in owners:
            owner.prepare_data()
        for owner in owners:
            owner.setup("fit")
        is_folder = stage == "train" and isinstance(self._data, ImageFolder)
        loaders = getattr(owners[0], f"{'calibration' if is_folder else stage}_dataloader")()
        mode: Any = "max_size_cycle" if stage == "train" else "sequential"
        for batch, *_ in CombinedLoader(spread_loaders(loaders), mode):
            if batch is not None:
                owners[0].trainer = trainer  # a validation in between may have attached its own trainer
                trainer.training = stage == "train"
                yield transferred(trainer, trainer.precision_plugin.convert_input(batch))

    @cached_property
    def _start(self) -> tuple[Any, Usage | None]:
        """The first batch that training_step takes, and what it does with it."""
        has_step, batch = is_overridden("training_step", self._module), None
        for place, batch in enumerate(islice(self.batches(), _BATCHES_TRIED if has_step else 1)):
            if has_step and (usage := self._discover(batch, place)):
                return batch, usage
        if batch is None:
            raise ValueError("The training data holds no batch.")
        return batch, None

    def _discover(self, batch: Any, place: int) -> Usage | None:
        if not (weights := [weight for weight in self._module.parameters() if weight.requires_grad]):
            return None
        self._trainer.optimizers = [torch.optim.SGD(weights)]  # it never steps, and only says which weights train
        with suppress(ValueError):  # the step may need a real run, so fall back on the forward
            return discover(self._trainer, self._name, batch, place, {})
        return None

    @cached_property
    def _batch_to_call(self) -> tuple[Callable[[Any], Any], Example]:
        """A function from a batch to a call, and the first call. The forward is preferred, since an export runs it."""
        (batch, usage), network = self._start, scratch_copy(self._network)
        if usage:
            take = partial(self._arguments, scratch_copy(self._module), usage)
            for name in dict.fromkeys([self._name, usage.receiver]):
                if (
                    name is not None
                    and (call := take(name, batch))
                    and _passes_on(network, call, relative_name(name, self._name))
                ):
                    return partial(take, name), call
        elif self._outer is not self._network and (way := self._inputs_from_outer(batch)):
            return way
        guesses = list(_calls_in(batch, network))
        if call := next(filter(partial(_runs, network), guesses), None):
            if _takes_image_list(call, network):
                return lambda one: _as_list(as_call(copied(one), call)), rows_of(_as_list(call), slice(1))
            return copied, call
        if usage and usage.receiver is not None:
            receiver = usage.receiver
            return lambda one: (seen := take(receiver, one)) and replace(seen, call=usage.call), usage.timed
        if usage:
            return lambda one: Example((copied(one),), call=usage.call), usage.timed
        if not guesses:
            raise ValueError(f"A training batch holds no tensor: it is a {type(batch).__name__}.")
        return copied, guesses[0]

    def _inputs_from_outer(self, batch: Any) -> tuple[Callable[[Any], Any], Example] | None:
        """Find a submodule's inputs by running the forward of the model around it, where there is no training_step."""
        name = next(name for name, module in named_modules(self._outer).items() if module is self._network)
        outer = scratch_copy(self._outer)
        if (entry := next(filter(partial(_runs, outer), _calls_in(batch, outer)), None)) is None:
            return None

        def take(one: Any) -> Example | None:
            return arguments_of(outer, name, as_call(one, entry))

        return (take, call) if (call := take(batch)) else None

    def _arguments(self, stand_in: nn.Module, usage: Usage, name: str, batch: Any) -> Example | None:
        """What training_step gives to the submodule `name`."""
        step, module = Example((batch,), call=Step(self._trainer, "", [usage.moment])), named_modules(stand_in)[name]
        with replaced(module, forward=module.__call__):  # `self.forward(x)` would bypass the recording hook
            return arguments_of(stand_in, name, step)


def _passes_on(network: nn.Module, call: Example, name: str | None) -> bool:
    """Whether the network's forward takes the call, and hands it to its submodule `name` as it is."""
    if not name:
        return _runs(network, call)
    seen = arguments_of(network, name, call) or Example()
    ours, theirs = (list(tensors_in(one.inputs_for(network))) for one in (call, seen))
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs)) and _runs(network, call)


def _runs(network: nn.Module, call: Example) -> bool:
    """Whether the network accepts the call. Two samples are tried first, since that is far cheaper."""
    for trial in (rows_of(call, slice(2)), call):
        with suppress(Exception):  # a forward that is given the wrong part of a batch can raise anything
            trial.run(network)
            return True
    return False


def _takes_image_list(call: Example, network: nn.Module) -> bool:
    """Whether the network is a detector that takes a list of images. Only as a list can its batches be split."""
    if len(call.args) != 1 or not is_images(call.args[0]):
        return False
    try:
        answer = rows_of(_as_list(call), slice(1)).run(network)
    except Exception:  # most networks take no list
        return False
    return isinstance(answer, list) and len(answer) == 1 and isinstance(answer[0], Mapping)


def _as_list(call: Example) -> Example:
    return replace(call, args=(list(call.args[0]),))


def _calls_in(batch: Any, network: nn.Module) -> Iterator[Example]:
    """The ways in which a network with no training_step may take a batch, the likeliest first."""
    if isinstance(batch, Mapping):
        names = [name for name in parameter_names(network) if name in batch and name not in _TARGET_NAMES]
        if names:
            yield Example((), {name: batch[name] for name in names})
        yield from (Example((tensor,)) for tensor in tensors_in(batch, 1))
        yield Example((batch,))
    elif isinstance(batch, list | tuple) and not is_image_list(batch):
        yield from (Example(tuple(batch[:count])) for count in range(1, len(batch) + 1))
    elif any(True for _ in tensors_in(batch)):
        yield Example((batch,))
