"""What every edit of a module offers, and the checks and steps that several share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from prune_kit.compat.pytorch import forgo_fused_encoder, pre_hooks
from prune_kit.model.naming import is_within


@dataclass(frozen=True)
class ModuleEdit(ABC):
    """A change to the module `name` that leaves its tensors alone. Files know each kind by its class's name."""

    name: str
    effect: ClassVar[str] = ""
    """What the module does afterwards, where no tensor's shape tells of it."""
    is_hook: ClassVar[bool] = False
    """Whether it adds code around a forward, which code that is already compiled doesn't notice."""
    changes_outputs: ClassVar[bool] = False
    """Whether the same tensors give other outputs without it."""
    moves_inward: ClassVar[bool] = False
    """Whether it belongs to the network, when it was made on a module that merely holds the network."""

    @abstractmethod
    def apply(self, model: nn.Module) -> None:
        """Make the edit. Applying it twice changes nothing more."""

    @abstractmethod
    def undo(self, model: nn.Module, original: Callable[[str], nn.Module]) -> None:
        """Take the edit back. `original` returns the module that had a given name before the edit."""

    @classmethod
    @abstractmethod
    def found_on(cls, name: str, module: nn.Module) -> Iterator[ModuleEdit]:
        """The edits of this kind that the module has had."""

    def is_possible(self, module: nn.Module) -> bool:
        """Whether a cut of `module` can have made it. A damaged file may hold any values."""
        return True

    @property
    def idle(self) -> list[str]:
        """The modules that it leaves with nothing to do, or with a single token."""
        return []


def have_it_called(modules: Mapping[str, nn.Module], child: str) -> None:
    for name, module in modules.items():
        if is_within(child.rpartition(".")[0], [name]):
            forgo_fused_encoder(module)


def drop_hooks(module: nn.Module, goes: Callable[[Any], bool]) -> None:
    hooks = pre_hooks(module)
    for key in [key for key, hook in hooks.items() if goes(hook)]:
        del hooks[key]


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def is_no_larger(value: Any, dense: Any) -> bool:
    if isinstance(value, tuple | list) and isinstance(dense, tuple | list):
        return len(value) == len(dense) and all(map(is_no_larger, value, dense))
    return type(value) is type(dense) is int and (value == dense or 0 <= value < dense)
