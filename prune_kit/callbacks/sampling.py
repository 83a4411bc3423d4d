"""Calibration batches from the training loader, drawn so that training loses none."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from prune_kit.callbacks.discovery import Usage, arguments_of
from prune_kit.callbacks.dry_run import Step, copied, transferred
from prune_kit.compat.lightning import read_ahead
from prune_kit.compat.pytorch import tree_leaves, tree_map_only
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.modes import sandbox
from prune_kit.model.nested import tensors_in


def training_batches(trainer: Trainer, current: Any, count: int) -> Iterable[Any]:
    """`count` batches as training_step gets them. Call this on all ranks, and read the result on any."""
    if all(map(_can_be_read_twice, tree_leaves(trainer.train_dataloader))):
        return _afresh(trainer, count)
    held = [(tensor, tensor.clone()) for tensor in tensors_in(current)]
    ahead = read_ahead(trainer, count - 1, copied)
    for tensor, values in held:
        if not torch.equal(tensor, values):  # the loader wrote its later batches over it
            tensor.copy_(values)
    return (_prepared(trainer, copied(batch)) if place else batch for place, batch in enumerate([current, *ahead]))


def _prepared(trainer: Trainer, batch: Any) -> Any:
    return transferred(trainer, trainer.precision_plugin.convert_input(batch))


def _can_be_read_twice(loader: Any) -> bool:
    """Any other loader, data set or sampler may keep its place in itself, or draw on a generator of its own."""
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        return False
    sampler = loader.batch_sampler or loader.sampler
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    has_generator = loader.generator or getattr(sampler, "generator", None)
    return type(sampler).__module__.startswith("torch.") and not has_generator


def _afresh(trainer: Trainer, count: int) -> Iterable[Any]:
    loaders = tree_map_only(DataLoader, _independent, trainer.train_dataloader)
    for batch, *_ in islice(CombinedLoader(loaders, "max_size_cycle"), count):
        yield _prepared(trainer, batch)


def _independent(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Persistent workers serve one iterator, which a second reader would reset."""
    twin = copy.copy(loader)
    vars(twin).update(_iterator=None, persistent_workers=False)
    return twin


def network_calls(trainer: Trainer, usage: Usage, batches: Iterable[Any]) -> list[Example]:
    """What the network is called with on those batches. Any randomness depends on the epoch alone."""
    stand_in, calls = scratch_copy(trainer.lightning_module), []
    now = usage.moment._replace(epoch=trainer.current_epoch, step=trainer.global_step)
    step = Step(trainer, "", [now, usage.moment])  # the second, for a step that skips the network just now
    with sandbox(trainer.strategy.root_device):
        torch.default_generator.manual_seed(trainer.current_epoch)
        for batch in batches:
            if batch is None:
                continue
            if usage.receiver is None:
                calls.append(Example((copied(batch),), call=usage.call))
            elif seen := arguments_of(stand_in, usage.receiver, Example((batch,), call=step)):
                calls.append(Example(seen.args, seen.kwargs, usage.call))
    return calls
