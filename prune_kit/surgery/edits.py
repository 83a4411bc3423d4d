"""The kinds of edit that a Plan is made of. Each names a tensor or a module, and holds only plain values."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prune_kit.compat.pytorch import Conv, forgo_fused_encoder, own_children, pre_hooks
from prune_kit.compat.timm import get_number, set_number
from prune_kit.model.naming import is_within, named_modules
from prune_kit.surgery.bypass import Bypassed
from prune_kit.surgery.images import Size
from prune_kit.surgery.modules import Removed, ResizeInput, keep_first_token
from prune_kit.surgery.outputs import Rule, is_rule
from prune_kit.surgery.renumbering import accept_keys_without_gaps
from prune_kit.surgery.scaling import scaling_parts, set_scaling
from prune_kit.surgery.tokens import FirstTokenReader, SkipTokens
from prune_kit.surgery.wrapping import unwrap, wrap, wrapper_of

# A module whose attribute was set remembers the first value, so that `save` can tell which were.
DENSE_ATTRIBUTES = "_unpruned_attributes"
CONFIG_CHANGES = "_prune_kit_config"
# In PyTorch's own layers, these say how or along which axis the layer works, and never how wide it is.
GEOMETRY = {"kernel_size", "stride", "padding", "output_padding", "dilation", "dim", "start_dim", "end_dim"}


@dataclass(frozen=True)
class Slice:
    """Keep the positions `kept[axis]` of a tensor."""

    name: str
    kept: dict[int, Tensor]

    def edited(self, values: Tensor) -> Tensor:
        for axis, positions in self.kept.items():
            if values.shape[axis] > 1:  # a factored second moment has already summed some axes away
                values = values.index_select(axis, positions.to(values.device))
        return values


@dataclass(frozen=True)
class Resample:
    """Bring a table of positions from the grid `before` to the grid `after`.

    The grid lies along `axis` and the next, or if `prefix` is given, flat along `axis` after that many other tokens.
    """

    name: str
    axis: int
    prefix: int | None
    before: tuple[int, int]
    after: tuple[int, int]

    def edited(self, values: Tensor) -> Tensor:
        if self.prefix is None:
            return self._on_grid(values) if values.shape[self.axis :][:2] == self.before else values
        if values.shape[self.axis] != self.prefix + math.prod(self.before):  # done already, or summed away
            return values
        if not values.is_floating_point():  # the numbers of the positions
            return values.narrow(self.axis, 0, self.prefix + math.prod(self.after))
        others, grid = values.tensor_split([self.prefix], self.axis)
        grid = self._on_grid(grid.unflatten(self.axis, self.before)).flatten(self.axis, self.axis + 1)
        return torch.cat([others, grid], self.axis)

    def _on_grid(self, values: Tensor) -> Tensor:
        planes = values.movedim((self.axis, self.axis + 1), (-2, -1))
        small = F.interpolate(planes.reshape(1, -1, *self.before).float(), self.after, mode="bicubic")
        # Bicubic overshoots, and an optimizer's second moment must not turn negative.
        small = small.to(values.dtype).clamp(values.min(), values.max())
        return small.view(*planes.shape[:-2], *self.after).movedim((-2, -1), (self.axis, self.axis + 1))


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


@dataclass(frozen=True)
class SetAttribute(ModuleEdit):
    """Set a module's plain number, or tuple or list of numbers, such as `num_heads`."""

    attribute: str
    value: int | Sequence[int]

    def note_dense_value(self, model: nn.Module) -> None:
        module = named_modules(model)[self.name]
        if not isinstance(dense := get_number(module, self.attribute), int | tuple | list):
            raise ValueError(f"{self.name or 'The model'} has no number called {self.attribute}.")
        vars(module).setdefault(DENSE_ATTRIBUTES, {}).setdefault(self.attribute, dense)

    def apply(self, model: nn.Module) -> None:
        self.note_dense_value(model)
        set_number(named_modules(model)[self.name], self.attribute, self.value)

    def undo(self, model: nn.Module, original: Callable[[str], nn.Module]) -> None:
        module = named_modules(model)[self.name]
        if self.attribute in (dense := vars(module).get(DENSE_ATTRIBUTES, {})):
            set_number(module, self.attribute, dense.pop(self.attribute))

    @classmethod
    def found_on(cls, name: str, module: nn.Module) -> Iterator[ModuleEdit]:
        return (cls(name, key, get_number(module, key)) for key in vars(module).get(DENSE_ATTRIBUTES, ()))

    def is_possible(self, module: nn.Module) -> bool:
        if isinstance(module, Conv) and self.attribute == "groups":  # the record has a table for these
            return False
        if self.attribute in GEOMETRY and (isinstance(module, Conv) or type(module).__module__.startswith("torch.")):
            return False
        dense = vars(module).get(DENSE_ATTRIBUTES, {}).get(self.attribute, get_number(module, self.attribute))
        return _is_no_larger(self.value, dense)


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
            _have_it_called(modules, place)

    @classmethod
    def found_on(cls, name: str, module: nn.Module) -> Iterator[ModuleEdit]:
        if isinstance(module, Removed):
            yield cls(name, module.result, module.outputs, module.dense_keys)

    def is_possible(self, module: nn.Module) -> bool:
        return bool(self.name) and (self.outputs is None or _is_count(self.outputs))

    @property
    def idle(self) -> list[str]:
        return [self.name]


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
        _drop_hooks(named_modules(model)[self.name], lambda hook: isinstance(hook, ResizeInput))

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
        is_fraction = type(self.scale) is tuple and len(self.scale) == 2 and all(map(_is_count, self.scale))
        return super().is_possible(module) and is_fraction and all(isinstance(name, str) for name in self.pooled)


@dataclass(frozen=True)
class FirstToken(ModuleEdit):
    """Run a module on the first token of its input alone, in every call. Only files of format 2 have it."""

    effect, is_hook = "skips tokens", True

    def apply(self, model: nn.Module) -> None:
        modules = named_modules(model)
        if keep_first_token not in pre_hooks(modules[self.name]).values():
            modules[self.name].register_forward_pre_hook(keep_first_token, with_kwargs=True)
        _have_it_called(modules, self.name)

    def undo(self, model: nn.Module, original: Callable[[str], nn.Module]) -> None:
        _drop_hooks(named_modules(model)[self.name], lambda hook: hook is keep_first_token)

    @classmethod
    def found_on(cls, name: str, module: nn.Module) -> Iterator[ModuleEdit]:
        if keep_first_token in pre_hooks(module).values():
            yield cls(name)


@dataclass(frozen=True)
class Bypass(ModuleEdit):
    """Have a layer return its input, until the shrink removes it. `outputs` is as for `Replace`."""

    outputs: int | None
    effect, is_hook = "is bypassed", True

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
        return bool(self.name) and (self.outputs is None or _is_count(self.outputs))


@dataclass(frozen=True)
class Describe(ModuleEdit):
    """Note that a Hugging Face model equals the one that its config gives with these `changes`, by field."""

    changes: dict[str, Any]

    def apply(self, model: nn.Module) -> None:
        module = named_modules(model)[self.name]
        if CONFIG_CHANGES not in vars(module):
            module.register_load_state_dict_pre_hook(accept_keys_without_gaps)
        vars(module)[CONFIG_CHANGES] = self.changes

    def undo(self, model: nn.Module, original: Callable[[str], nn.Module]) -> None:
        vars(named_modules(model)[self.name])[CONFIG_CHANGES] = {}  # the hook stays, and has nothing to do

    @classmethod
    def found_on(cls, name: str, module: nn.Module) -> Iterator[ModuleEdit]:
        if changes := vars(module).get(CONFIG_CHANGES):
            yield cls(name, changes)

    def is_possible(self, module: nn.Module) -> bool:
        return hasattr(module, "save_pretrained") and isinstance(self.changes, dict)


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
                _have_it_called(inside, name)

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


def _have_it_called(modules: Mapping[str, nn.Module], child: str) -> None:
    for name, module in modules.items():
        if is_within(child.rpartition(".")[0], [name]):
            forgo_fused_encoder(module)


def _drop_hooks(module: nn.Module, goes: Callable[[Any], bool]) -> None:
    hooks = pre_hooks(module)
    for key in [key for key, hook in hooks.items() if goes(hook)]:
        del hooks[key]


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _shrinks(before: Size, after: Size, multiple: int) -> bool:
    is_pair = isinstance(after, tuple | list) and len(after) == 2
    return is_pair and _is_no_larger(after, before) and all(map(_is_count, (*after, multiple)))


def _is_no_larger(value: Any, dense: Any) -> bool:
    if isinstance(value, tuple | list) and isinstance(dense, tuple | list):
        return len(value) == len(dense) and all(map(_is_no_larger, value, dense))
    return type(value) is type(dense) is int and (value == dense or 0 <= value < dense)


TensorEdit = Slice | Resample
Edit = TensorEdit | ModuleEdit
MODULE_EDITS: tuple[type[ModuleEdit], ...] = (
    SetAttribute,
    Resize,
    ResizeAround,
    LimitUpsampling,
    FirstToken,
    ReadFirstToken,
    Bypass,
    Replace,
    Describe,
)
