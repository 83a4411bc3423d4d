"""Checks that the model which a changed config builds is equal to the pruned model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.compat.huggingface import built_like, quietly
from prune_kit.graph.picks import Picks
from prune_kit.graph.tracer import plain_tensors
from prune_kit.model.copying import device_of, scratch_copy
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.modes import full_precision
from prune_kit.model.naming import named_modules, named_tensors, plain_name
from prune_kit.storage.pretrained.rebuilding import Changes, changed_config, difference
from prune_kit.surgery.equivalence import TOLERANCE, fill_zeros, relative_error, varied
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.renumbering import removed_in, with_gaps, without_gaps


def rebuilding_fault(root: nn.Module, name: str, example: Example, plan: Plan, changes: Changes) -> str | None:
    """How the submodel `name`, cut by `plan`, differs from the one built from its config with `changes`, or None."""
    cut = scratch_copy(root).float()
    with torch.no_grad():
        fill_zeros(named_tensors(cut))
    plan.apply(cut)
    inner: Any = named_modules(cut)[name]
    try:
        with quietly():
            rebuilt = built_like(inner, changed_config(inner.config, changes)).float()
        if found := difference(inner, rebuilt) or _changed_setting(inner, rebuilt):
            return found
        _fill(rebuilt, inner)
        other, example, picks = scratch_copy(cut, {id(inner): rebuilt}), varied(example), Picks()
        expected = _outputs(cut, inner, picks.during(example))
        actual = _outputs(other, rebuilt, Picks(picks).during(example))
    except Exception as error:  # the user's constructor and forward can raise anything
        return f"the model does not run ({first_line(error)})"
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return "the model that is built from the config has other outputs"
    for got, wanted in zip(actual, expected):
        if not (distance := relative_error(got, wanted)) <= TOLERANCE:
            return f"the model that is built from the config gives other results (relative error {distance:.1e})"
    return None


def _outputs(root: nn.Module, inner: nn.Module, example: Example) -> list[Tensor]:
    """The outputs of `root` and of `inner`, since `root` may return only a loss."""
    seen: list[Tensor] = []
    inner.register_forward_hook(lambda _, __, output: seen.extend(plain_tensors(output)))
    with full_precision(device_of(root)):
        return [*plain_tensors(example.run(root)), *seen]


def _fill(rebuilt: nn.Module, model: nn.Module) -> None:
    """Load `model`'s weights into `rebuilt`. As in `from_pretrained`, unsaved buffers keep the constructor's values."""
    removed = removed_in(model)
    state = {without_gaps(plain_name(key), removed): value for key, value in model.state_dict().items()}
    rebuilt.load_state_dict(state, strict=False, assign=True)
    rebuilt.to(device_of(model))
    own = named_modules(model)
    kept = {without_gaps(name, removed) for name in own if name not in removed}
    for name in named_modules(rebuilt).keys() - kept:  # remove the parts that the original was built without
        parent, _, child = name.rpartition(".")
        if parent in kept and getattr(own[with_gaps(parent, removed)], child, 0) is None:
            setattr(rebuilt.get_submodule(parent), child, None)


def _changed_setting(model: nn.Module, rebuilt: nn.Module) -> str | None:
    """Describe a setting, such as a sliding window, that a layer would change by moving to a lower index.

    A short example would not show that difference in the outputs.
    """
    removed, others = removed_in(model), named_modules(rebuilt)
    for name, module in named_modules(model).items():
        if name in removed or (moved := without_gaps(name, removed)) == name or moved not in others:
            continue
        for key, value in vars(module).items():
            other = vars(others[moved]).get(key, value)
            # Numbers are left to the comparison of outputs: they may count the layers, or be a width.
            is_switch = any(one is None or isinstance(one, bool | str) for one in (value, other))
            if is_switch and key != "training" and not key.startswith("_") and value != other:
                return f"{name} has {key}={value!r}, and the config gives it {other!r} in its new place"
    return None
