"""The edit of a number that a module holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from prune_kit.compat.pytorch import Conv
from prune_kit.compat.timm import get_number, set_number
from prune_kit.model.naming import named_modules
from prune_kit.surgery.edits.base import ModuleEdit, is_no_larger

# A module whose attribute was set remembers the first value, so that `save` can tell which were.
DENSE_ATTRIBUTES = "_unpruned_attributes"
# In PyTorch's own layers, these say how or along which axis the layer works, and never how wide it is.
GEOMETRY = {"kernel_size", "stride", "padding", "output_padding", "dilation", "dim", "start_dim", "end_dim"}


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
        return is_no_larger(self.value, dense)
