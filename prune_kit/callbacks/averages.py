"""Finds the running averages of the weights (EMA, SWA), which must be masked and cut along with the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from prune_kit.compat.fsdp import local
from prune_kit.model.naming import named_modules, named_tensors, relative_name


class Average(NamedTuple):
    """`copy` follows the module called `followed`. Both that and `network` are names within the LightningModule."""

    copy: nn.Module
    followed: str
    network: str

    def own_name(self, name: str) -> str | None:
        """What a tensor or module of the network is called within the copy."""
        return relative_name(f"{self.network}.{name}".strip("."), self.followed)

    def counterparts(self, names: Mapping[str, Any] | list[str]) -> dict[str, Tensor]:
        tensors = named_tensors(self.copy)
        return {name: tensors[own] for name in names if (own := self.own_name(name)) in tensors}


def find_averages(trainer: Trainer, network: str, moving: Mapping[str, str]) -> list[Average]:
    """Copies that a callback holds, those in a wrapper such as AveragedModel, and the module's own `moving` ones."""
    module = trainer.lightning_module
    held = [value for callback in trainer.callbacks for value in vars(callback).values()]  # type: ignore[attr-defined]
    modules = named_modules(module)
    copies: list[Any] = [value.module for value in (*held, *modules.values()) if _is_wrapper(value)]
    copies += [value for value in held if type(value) is type(module) and value is not module]
    found = {modules[name]: followed for name, followed in moving.items()}
    for copy in copies:
        names = named_tensors(copy).keys()
        kind = type(named_modules(copy)[""])
        for name, original in modules.items():
            if type(original) is kind and original not in copies and named_tensors(original).keys() == names:
                found.setdefault(copy, name)
    return [Average(copy, followed, network) for copy, followed in found.items()]


def _is_wrapper(value: Any) -> bool:
    updates = any(hasattr(type(value), method) for method in ("update", "update_parameters"))
    return updates and isinstance(getattr(value, "module", None), nn.Module)


class Twins:
    """A module's own copy of its network may be a teacher or an average. An average changes, without a gradient."""

    def __init__(self, module: nn.Module, twins: Mapping[str, str]) -> None:
        modules = named_modules(module)
        weights = {name: max(modules[name].parameters(), key=torch.numel) for name in twins}
        self._twins = twins
        self._watched = {name: (weight, _glimpse(weight).clone()) for name, weight in weights.items()}

    @property
    def undecided(self) -> bool:
        return bool(self._watched)

    def newly_moving(self) -> dict[str, str]:
        moved = [
            name
            for name, (weight, before) in self._watched.items()
            if weight.grad is None and not torch.equal(_glimpse(weight), before)
        ]
        self._watched = {name: watched for name, watched in self._watched.items() if name not in moved}
        return {name: self._twins[name] for name in moved}


def _glimpse(weight: Tensor) -> Tensor:
    """A few values, spread over the whole, since some of its rows may be masked."""
    return local(weight.detach()).flatten()[:: max(weight.numel() // 1024, 1) | 1]
