"""The edits that take a module out of the forward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from prune_kit.compat.pytorch import own_children
from prune_kit.model.naming import named_modules
from prune_kit.surgery.bypass import Bypassed
from prune_kit.surgery.edits.base import ModuleEdit, have_it_called, is_count
from prune_kit.surgery.modules import Removed
from prune_kit.surgery.wrapping import unwrap, wrap, wrapper_of


@dataclass(frozen=True)
class Replace(ModuleEdit):
    """Put a `Removed` in a module's place. `keys` are the state_dict keys that go with the module."""

    result: str
    outputs: int | None
    keys: tuple[str, ...]
    effect = "is removed"

    def apply(self, model: nn.Module) -> None:
        modules = named_modules(model)
        self._swap(modules, Removed(modules[self.name], self.result, self.outputs, self.keys))

    def undo(self, model: nn.Module, original: Callable[[str], nn.Module]) -> None:
        self._swap(named_modules(model), original(self.name))

    def _swap(self, modules: Mapping[str, nn.Module], new: nn.Module) -> None:
        for place in [name for name, module in modules.items() if module is modules[self.name]]:  # it may have several
            parent, _, child = place.rpartition(".")
            own_children(modules[parent])[child] = new
            have_it_called(modules, place)

    @classmethod
    def found_on(cls, name: str, module: nn.Module) -> Iterator[ModuleEdit]:
        if isinstance(module, Removed):
            yield cls(name, module.result, module.outputs, module.dense_keys)

    def is_possible(self, module: nn.Module) -> bool:
        return bool(self.name) and (self.outputs is None or is_count(self.outputs))

    @property
    def idle(self) -> list[str]:
        return [self.name]


@dataclass(frozen=True)
class Bypass(ModuleEdit):
    """Have a layer return its input, until the shrink removes it. `outputs` is as for `Replace`."""

    outputs: int | None
    effect, is_hook, changes_outputs = "is bypassed", True, True

    def apply(self, model: nn.Module) -> None:
        if not isinstance(module := named_modules(model)[self.name], Removed):
            wrap(module, Bypassed(self.outputs))

    def undo(self, model: nn.Module, original: Callable[[str], nn.Module]) -> None:
        unwrap(named_modules(model)[self.name], Bypassed)

    @classmethod
    def found_on(cls, name: str, module: nn.Module) -> Iterator[ModuleEdit]:
        if wrapper := wrapper_of(module, Bypassed):
            yield cls(name, wrapper.outputs)

    def is_possible(self, module: nn.Module) -> bool:
        return bool(self.name) and (self.outputs is None or is_count(self.outputs))
