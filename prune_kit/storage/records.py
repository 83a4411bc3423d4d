"""Whether a file's edits are ones that a cut makes, and cover all that the model has had before."""

from __future__ import annotations

from torch import nn

from prune_kit.model.naming import is_within, named_modules, named_tensors
from prune_kit.storage.cuts import Shapes
from prune_kit.surgery.plan import Plan, module_edits


def impossible_edit(model: nn.Module, plan: Plan) -> str | None:
    """Describes the first edit that no cut of `model` makes."""
    modules = named_modules(model)
    for name, count in plan.groups.items():
        if type(count) is not int or count < 1:
            return f"it gives {name} {count!r} groups"
    for edit in plan.module_edits:
        if edit.name not in modules:
            return f"it changes {edit.name}, which the model lacks"
        if not edit.is_possible(modules[edit.name]):
            return f"no cut makes its {edit}"
    return None


def earlier_cut(model: nn.Module, plan: Plan, shapes: Shapes) -> str | None:
    """Describes a cut that `model` has had, and that the file with this `plan` and these `shapes` has not."""
    again = {(type(edit), edit.name) for edit in plan.edits}
    for edit in module_edits(model).module_edits:
        if edit.effect and (type(edit), edit.name) not in again and not is_within(edit.name, plan.removed):
            return f"its {edit.name} {edit.effect}" if edit.name else f"it {edit.effect}"
    for name, tensor in named_tensors(model).items():
        if any(new > old for new, old in zip(shapes.get(name, ()), tensor.shape)):
            return f"its {name} is narrower"
    return None
