"""The kinds of edit that a Plan is made of. Each names a tensor or a module, and holds only plain values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prune_kit.compat.pytorch import forgo_fused_encoder, own_children, pre_hooks
from prune_kit.compat.timm import get_number, set_number
from prune_kit.model.naming import is_within, named_modules
from prune_kit.surgery.modules import Removed, ResizeInput, keep_first_token

# A module whose attribute was set remembers the first value, so that `save` can tell which were.
DENSE_ATTRIBUTES = "_unpruned_attributes"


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
class SetAttribute:
    """Set a module's plain number, or tuple or list of numbers, such as `num_heads`."""

    name: str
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


@dataclass(frozen=True)
class Replace:
    """Put a `Removed` in a module's place. `keys` are the state_dict keys that go with the module."""

    name: str
    result: str
    outputs: int | None
    keys: tuple[str, ...]

    def apply(self, model: nn.Module) -> None:
        modules = named_modules(model)
        removed = Removed(original := modules[self.name], self.result, self.outputs, self.keys)
        for place in [name for name, module in modules.items() if module is original]:  # it may have several names
            parent, _, child = place.rpartition(".")
            own_children(modules[parent])[child] = removed
            _have_it_called(modules, place)


@dataclass(frozen=True)
class Resize:
    """Scale the image that a module is called with, from the height and width `before` to `after`."""

    name: str
    before: tuple[int, int]
    after: tuple[int, int]

    def apply(self, model: nn.Module) -> None:
        module = named_modules(model)[self.name]
        hook, hooks = ResizeInput(self.before, self.after), pre_hooks(module)
        if earlier := [key for key, other in hooks.items() if isinstance(other, ResizeInput)]:
            hooks[earlier[0]] = hook
        else:
            module.register_forward_pre_hook(hook, with_kwargs=True)


@dataclass(frozen=True)
class FirstToken:
    """Run a module on the first token of its input alone."""

    name: str

    def apply(self, model: nn.Module) -> None:
        modules = named_modules(model)
        if keep_first_token not in pre_hooks(modules[self.name]).values():
            modules[self.name].register_forward_pre_hook(keep_first_token, with_kwargs=True)
        _have_it_called(modules, self.name)


def _have_it_called(modules: Mapping[str, nn.Module], child: str) -> None:
    for name, module in modules.items():
        if is_within(child.rpartition(".")[0], [name]):
            forgo_fused_encoder(module)


TensorEdit = Slice | Resample
Edit = Slice | Resample | SetAttribute | Replace | Resize | FirstToken
