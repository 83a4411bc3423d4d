"""The edit that notes which Hugging Face config gives the pruned model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from prune_kit.model.naming import named_modules
from prune_kit.surgery.edits.base import ModuleEdit
from prune_kit.surgery.renumbering import accept_keys_without_gaps

CONFIG_CHANGES = "_prune_kit_config"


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
