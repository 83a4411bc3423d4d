"""The edits that run a module on the first token alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from prune_kit.compat.pytorch import pre_hooks
from prune_kit.model.naming import named_modules
from prune_kit.surgery.edits.base import ModuleEdit, drop_hooks, have_it_called
from prune_kit.surgery.modules import Removed, keep_first_token
from prune_kit.surgery.tokens import FirstTokenReader, SkipTokens
from prune_kit.surgery.wrapping import unwrap, wrap, wrapper_of


@dataclass(frozen=True)
class FirstToken(ModuleEdit):
    """Run a module on the first token of its input alone, in every call. Only files of format 2 have it."""

    effect, is_hook = "skips tokens", True

    def apply(self, model: nn.Module) -> None:
        modules = named_modules(model)
        if keep_first_token not in pre_hooks(modules[self.name]).values():
            modules[self.name].register_forward_pre_hook(keep_first_token, with_kwargs=True)
        have_it_called(modules, self.name)

    def undo(self, model: nn.Module, original: Callable[[str], nn.Module]) -> None:
        drop_hooks(named_modules(model)[self.name], lambda hook: hook is keep_first_token)

    @classmethod
    def found_on(cls, name: str, module: nn.Module) -> Iterator[ModuleEdit]:
        if keep_first_token in pre_hooks(module).values():
            yield cls(name)


@dataclass(frozen=True)
class ReadFirstToken(ModuleEdit):
    """In calls of this module, run the `modules` inside it on the first token alone.

    That holds while it returns no more than so many `sequences`: tensors with more than two axes.
    """

    modules: tuple[str, ...]
    sequences: int
    effect, is_hook = "skips tokens", True

    def apply(self, model: nn.Module) -> None:
        inside = named_modules(named_modules(model)[self.name])
        wrap(inside[""], reader := FirstTokenReader(self.modules, self.sequences))
        for name in self.modules:
            if name in inside and not isinstance(inside[name], Removed):
                inside[name].register_forward_pre_hook(SkipTokens(reader), with_kwargs=True)
                have_it_called(inside, name)

    def undo(self, model: nn.Module, original: Callable[[str], nn.Module]) -> None:
        unwrap(named_modules(model)[self.name], FirstTokenReader)

    @classmethod
    def found_on(cls, name: str, module: nn.Module) -> Iterator[ModuleEdit]:
        if reader := wrapper_of(module, FirstTokenReader):
            yield cls(name, reader.modules, reader.sequences)

    def is_possible(self, module: nn.Module) -> bool:
        return type(self.sequences) is int and all(isinstance(name, str) and name for name in self.modules)

    @property
    def idle(self) -> list[str]:
        return [f"{self.name}.{name}".removeprefix(".") for name in self.modules]
