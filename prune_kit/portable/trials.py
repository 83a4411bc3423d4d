"""Trying other values in one model's config, to see what model they give."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from prune_kit.compat.huggingface import quietly
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.naming import named_modules
from prune_kit.portable.proof import rebuilding_fault
from prune_kit.storage.pretrained.rebuilding import (
    Changes,
    Shapes,
    changed_config,
    difference,
    shapes_of,
    skeleton,
)
from prune_kit.surgery.edits import CONFIG_CHANGES
from prune_kit.surgery.plan import Plan, module_edits
from prune_kit.surgery.renumbering import removed_in, with_gaps


class Trials:
    """Tries config changes on the Hugging Face model `name` within `root`. All names are relative to `root`."""

    def __init__(self, root: nn.Module, name: str, example: Example) -> None:
        self.root, self.name, self._example = root, name, example
        self.model: Any = named_modules(root)[name]
        self.earlier = dict(vars(self.model).get(CONFIG_CHANGES, {}))  # from an earlier portable cut
        self._removed = removed_in(self.model)
        if fault := self._undescribed():
            raise ValueError(
                f"portable=True needs a model that its config describes, and {name or 'this one'} differs: {fault}."
            )
        self.fields = changed_config(self.model.config, self.earlier).to_dict()
        self.dense: Shapes = self.shapes({}) or {}

    def _undescribed(self) -> str | None:
        edits = module_edits(self.model)
        for edit in edits.module_edits:
            if edit.effect and edit.name not in edits.removed:
                return f"its {edit.name} {edit.effect}" if edit.name else f"it {edit.effect}"
        try:
            with quietly():
                return difference(self.model, skeleton(self.model, self.earlier))
        except Exception as error:  # a user's constructor can raise anything
            return f"it can't be built from its config alone ({first_line(error)})"

    def numbers(self) -> dict[str, int | None]:
        """The fields, and the entries of lists, that are whole numbers above 1 or unset."""
        found = dict(_leaves(self.fields))
        return {path: value for path, value in found.items() if value is None or (type(value) is int and value > 1)}

    def is_derived(self, path: str) -> bool:
        """Whether the config gives the field its present value when it is left unset."""
        with suppress(Exception), quietly():  # a config can refuse a value with any error
            return changed_config(self.model.config, self.earlier | {path: None}).to_dict() == self.fields
        return False

    def shapes(self, changes: Changes) -> Shapes | None:
        """The tensor shapes of the model that these changes build, or None if it can't be built."""
        try:
            with quietly():
                shapes = shapes_of(skeleton(self.model, self.earlier | dict(changes)))
        except Exception:  # a config or a constructor can refuse a value with any error
            return None
        return {f"{self.name}.{with_gaps(name, self._removed)}".lstrip("."): shape for name, shape in shapes.items()}

    def fault(self, plan: Plan, changes: Changes) -> str | None:
        return rebuilding_fault(self.root, self.name, self._example, plan, self.earlier | dict(changes))


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(value, list) or (isinstance(key, str) and key.isidentifier()):  # labels are no fields
                yield from _leaves(item, f"{path}.{key}".lstrip("."))
    else:
        yield path, value
