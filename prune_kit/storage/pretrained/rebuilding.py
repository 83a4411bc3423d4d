"""Building a Hugging Face model anew from its config, with some of the fields changed."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch

from prune_kit.compat.huggingface import built_like
from prune_kit.model.naming import named_modules, named_tensors
from prune_kit.surgery.renumbering import removed_in, without_gaps

Changes = Mapping[str, Any]  # new values, by paths such as "text_config.intermediate_size" or "depths.2"
Shapes = dict[str, tuple[int, ...]]


def _step(holder: Any, part: str) -> Any:
    return holder[int(part) if isinstance(holder, list) else part]


def field_at(fields: Mapping[str, Any], path: str) -> Any:
    return reduce(_step, path.split("."), fields)


def has_changes(fields: Mapping[str, Any], changes: Changes) -> bool:
    """A change to None leaves the value to the config."""
    try:
        return all(value is None or field_at(fields, path) == value for path, value in changes.items())
    except (LookupError, TypeError):
        return False


def changed_config(config: Any, changes: Changes) -> Any:
    """It is made as `from_pretrained` makes one, so it passes the same checks and derives the same further fields."""
    fields = config.to_dict()
    for path, value in changes.items():
        *parents, last = path.split(".")
        holder = reduce(_step, parents, fields)
        holder[int(last) if isinstance(holder, list) else last] = list(value) if isinstance(value, list) else value
    return type(config).from_dict(fields)


def skeleton(model: Any, changes: Changes) -> Any:
    """A model of the same class whose tensors have only shapes."""
    with torch.device("meta"):
        return built_like(model, changed_config(model.config, changes))


def shapes_of(model: Any) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in named_tensors(model).items()}


def difference(model: Any, rebuilt: Any) -> str | None:
    """How the two differ in structure. `rebuilt` may have a part that a constructor's switch left out of `model`."""
    removed, shapes, modules = removed_in(model), shapes_of(rebuilt), named_modules(rebuilt)
    for name, shape in shapes_of(model).items():
        if (other := shapes.get(without_gaps(name, removed))) != shape:
            return f"{name} has the shape {list(shape)}, and the config gives it {list(other) if other else 'none'}"
    for name in removed:
        parent, _, last = name.rpartition(".")
        end = without_gaps(f"{parent}.{len(list(named_modules(model)[parent].children()))}", removed)
        if not last.isdigit() or end in modules:
            return f"{name} is removed, and the config has it"
    return None
