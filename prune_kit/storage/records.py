"""Whether a file's edits are ones that a cut makes, and cover all that the model has had before."""

from __future__ import annotations

from typing import Any

from torch import nn

from prune_kit.compat.pytorch import Conv
from prune_kit.compat.timm import get_number
from prune_kit.model.naming import is_within, named_modules, named_tensors
from prune_kit.storage.cuts import Shapes
from prune_kit.surgery.edits import DENSE_ATTRIBUTES, Edit, Replace, Resize, SetAttribute, TensorEdit
from prune_kit.surgery.plan import UNSHAPED, Plan, module_edits

# In PyTorch's own layers, these say how or along which axis the layer works, and never how wide it is.
_GEOMETRY = {"kernel_size", "stride", "padding", "output_padding", "dilation", "dim", "start_dim", "end_dim"}


def impossible_edit(model: nn.Module, plan: Plan) -> str | None:
    """Describes the first edit that no cut of `model` makes."""
    modules = named_modules(model)
    for name, count in plan.groups.items():
        if type(count) is not int or count < 1:
            return f"it gives {name} {count!r} groups"
    for edit in plan.edits:
        if isinstance(edit, TensorEdit):
            continue
        if edit.name not in modules:
            return f"it changes {edit.name}, which the model lacks"
        if not _is_possible(edit, modules[edit.name]):
            return f"no cut makes its {edit}"
    return None


def _is_possible(edit: Edit, module: nn.Module) -> bool:
    if isinstance(edit, SetAttribute):
        if isinstance(module, Conv) and edit.attribute == "groups":  # the record has a table for these
            return False
        if edit.attribute in _GEOMETRY and (isinstance(module, Conv) or type(module).__module__.startswith("torch.")):
            return False
        dense = vars(module).get(DENSE_ATTRIBUTES, {}).get(edit.attribute, get_number(module, edit.attribute))
        return _is_no_larger(edit.value, dense)
    if isinstance(edit, Resize):
        return _is_no_larger(edit.after, edit.before) and len(edit.after) == 2 and min(edit.after) > 0
    if isinstance(edit, Replace):
        return bool(edit.name) and (edit.outputs is None or (type(edit.outputs) is int and edit.outputs > 0))
    return True


def _is_no_larger(value: Any, dense: Any) -> bool:
    if isinstance(value, tuple | list) and isinstance(dense, tuple | list):
        return len(value) == len(dense) and all(map(_is_no_larger, value, dense))
    return type(value) is type(dense) is int and (value == dense or 0 <= value < dense)


def earlier_cut(model: nn.Module, plan: Plan, shapes: Shapes) -> str | None:
    """Describes a cut that `model` has had, and that the file with this `plan` and these `shapes` has not."""
    again = {(type(edit), edit.name) for edit in plan.edits}
    for edit in module_edits(model).edits:
        if isinstance(edit, UNSHAPED) and (type(edit), edit.name) not in again:
            if isinstance(edit, Resize):
                return "it resizes its images"
            if not is_within(edit.name, plan.removed):
                return f"its {edit.name} " + ("is removed" if isinstance(edit, Replace) else "skips tokens")
    for name, tensor in named_tensors(model).items():
        if any(new > old for new, old in zip(shapes.get(name, ()), tensor.shape)):
            return f"its {name} is narrower"
    return None
