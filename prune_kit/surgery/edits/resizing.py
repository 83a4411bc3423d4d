"""The edits that make a module work at a lower resolution."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from prune_kit.compat.pytorch import pre_hooks
from prune_kit.model.naming import named_modules
from prune_kit.surgery.edits.base import ModuleEdit, drop_hooks, is_count, is_no_larger
from prune_kit.surgery.images import Size
from prune_kit.surgery.modules import ResizeInput
from prune_kit.surgery.outputs import Rule, is_rule
from prune_kit.surgery.scaling import scaling_parts, set_scaling


@dataclass(frozen=True)
class Resize(ModuleEdit):
    """Scale the image that a module is called with, from the height and width `before` to `after`.

    Other sizes are scaled by the same factor, to the nearest `multiple`.
    """

    before: Size
    after: Size
    multiple: int = 1
    effect = "resizes its images"
    is_hook = changes_outputs = moves_inward = True

    def apply(self, model: nn.Module) -> None:
        module = named_modules(model)[self.name]
        hook, hooks = ResizeInput(self.before, self.after, self.multiple), pre_hooks(module)
        if earlier := [key for key, other in hooks.items() if isinstance(other, ResizeInput)]:
            hooks[earlier[0]] = hook
        else:
            module.register_forward_pre_hook(hook, with_kwargs=True)

    def undo(self, model: nn.Module, original: Callable[[str], nn.Module]) -> None:
        drop_hooks(named_modules(model)[self.name], lambda hook: isinstance(hook, ResizeInput))

    @classmethod
    def found_on(cls, name: str, module: nn.Module) -> Iterator[ModuleEdit]:
        hooks = [hook for hook in pre_hooks(module).values() if isinstance(hook, ResizeInput)]
        return (cls(name, hook.before, hook.after, hook.multiple) for hook in hooks)

    def is_possible(self, module: nn.Module) -> bool:
        return _shrinks(self.before, self.after, self.multiple)


@dataclass(frozen=True)
class ScalingEdit(ModuleEdit):
    """The module works at a lower resolution, and the rules for its `outputs` bring those back to the caller's.

    The layer `guarded`, named from that module, refuses to run in any other call.
    """

    guarded: str
    outputs: tuple[Rule, ...]
    training_outputs: tuple[Rule, ...]
    is_hook = changes_outputs = True

    def apply(self, model: nn.Module) -> None:
        module, settings = named_modules(model)[self.name], {k: v for k, v in vars(self).items() if k != "name"}
        set_scaling(module, scaling_parts(module) | {type(self).__name__: settings})

    def undo(self, model: nn.Module, original: Callable[[str], nn.Module]) -> None:
        module = named_modules(model)[self.name]
        set_scaling(module, {kind: part for kind, part in scaling_parts(module).items() if kind != type(self).__name__})

    @classmethod
    def found_on(cls, name: str, module: nn.Module) -> Iterator[ModuleEdit]:
        if settings := scaling_parts(module).get(cls.__name__):
            yield cls(name, **settings)

    def is_possible(self, module: nn.Module) -> bool:
        lists = self.outputs, self.training_outputs
        return isinstance(self.guarded, str) and all(type(one) is tuple and all(map(is_rule, one)) for one in lists)


@dataclass(frozen=True)
class ResizeAround(ScalingEdit):
    """As `Resize`, with pixel masks following the image, and with the outputs brought back."""

    before: Size
    after: Size
    multiple: int
    effect = Resize.effect

    def is_possible(self, module: nn.Module) -> bool:
        return super().is_possible(module) and _shrinks(self.before, self.after, self.multiple)


@dataclass(frozen=True)
class LimitUpsampling(ScalingEdit):
    """Enlarge no map beyond the fraction `scale` of the module's input, until the outputs are ready.

    The `pooled` modules inside it have their skip connections pooled as they are called.
    """

    scale: tuple[int, int]
    pooled: tuple[str, ...] = ()
    effect = "leaves out upsamplings"

    def is_possible(self, module: nn.Module) -> bool:
        is_fraction = type(self.scale) is tuple and len(self.scale) == 2 and all(map(is_count, self.scale))
        return super().is_possible(module) and is_fraction and all(isinstance(name, str) for name in self.pooled)


def _shrinks(before: Size, after: Size, multiple: int) -> bool:
    is_pair = isinstance(after, tuple | list) and len(after) == 2
    return is_pair and is_no_larger(after, before) and all(map(is_count, (*after, multiple)))
