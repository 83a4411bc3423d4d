"""Calibration batches from the training loader, drawn without disturbing the epoch that is reading it."""

from __future__ import annotations

import copy
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from prune_kit.callbacks.discovery import Usage, arguments_of
from prune_kit.callbacks.dry_run import Step, transferred
from prune_kit.compat.pytorch import tree_map_only
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.modes import sandbox


def training_calls(trainer: Trainer, usage: Usage, count: int) -> list[Example]:
    """What the network is called with on `count` training batches. They depend on the epoch alone."""
    module, strategy = trainer.lightning_module, trainer.strategy
    stand_in, calls = scratch_copy(module), []
    loaders = tree_map_only(DataLoader, _independent, trainer.train_dataloader)
    with sandbox(strategy.root_device):
        torch.default_generator.manual_seed(trainer.current_epoch)
        for batch, *_ in islice(CombinedLoader(loaders, "max_size_cycle"), count):
            batch = transferred(trainer, trainer.precision_plugin.convert_input(batch))
            if usage.receiver is None:
                calls.append(Example((batch,), call=usage.call))
            elif seen := arguments_of(stand_in, usage.receiver, Example((batch,), call=Step(trainer, ""))):
                calls.append(Example(seen.args, seen.kwargs, usage.call))
    return calls


def _independent(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Persistent workers serve one iterator, which a second reader would reset."""
    twin = copy.copy(loader)
    vars(twin).update(_iterator=None, persistent_workers=False)
    return twin
