"""A pruned model keeps a stand-in for each removed layer. A model that is built from a config has no such gaps.

Pickled models name the hook, so it stays here.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import nn

from prune_kit.model.naming import named_modules
from prune_kit.surgery.modules import Removed


def removed_in(model: nn.Module) -> list[str]:
    return [name for name, module in named_modules(model).items() if isinstance(module, Removed)]


def without_gaps(name: str, removed: Collection[str]) -> str:
    """What a module or tensor is called once the `removed` layers have been deleted from their lists."""
    parts = name.split(".")
    return ".".join(
        str(int(part) - sum(gap < int(part) for gap in _gaps(parts[:place], removed))) if part.isdigit() else part
        for place, part in enumerate(parts)
    )


def with_gaps(name: str, removed: Collection[str]) -> str:
    """The reverse of `without_gaps`."""
    parts = name.split(".")
    for place in range(len(parts)):
        for gap in _gaps(parts[:place], removed) if parts[place].isdigit() else ():
            parts[place] = str(int(parts[place]) + (gap <= int(parts[place])))
    return ".".join(parts)


def _gaps(parent: list[str], removed: Collection[str]) -> list[int]:
    splits = (name.rpartition(".") for name in removed)
    return sorted(int(last) for owner, _, last in splits if owner == ".".join(parent) and last.isdigit())


def accept_keys_without_gaps(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A load_state_dict pre-hook. transformers' Trainer resumes by loading its folder's weights into the live model."""
    removed = removed_in(model)
    layers = {name.rpartition(".")[0] + "." for name in removed}
    own = {key for key in model.state_dict() if key.startswith(tuple(layers))}
    given = {key.removeprefix(prefix) for key in state if key.startswith(tuple(prefix + name for name in layers))}
    if given != own and {with_gaps(key, removed) for key in given} == own:
        state.update({prefix + with_gaps(key, removed): state.pop(prefix + key) for key in given})
