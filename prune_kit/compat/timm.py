"""Where timm's models state their widths for other code to read. No forward uses these, so no op reveals them."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from prune_kit.compat.configs import CONFIG, counts_in_config, with_counts

FEATURE_INFO = "feature_info"
# On a model and its head: the widths of what `forward_features` returns, and of what the classifier reads.
FEATURE_WIDTHS = ("num_features", "in_features")
HIDDEN_WIDTHS = ("head_hidden_size", "hidden_size")


def feature_levels(module: nn.Module) -> list[dict[str, Any]]:
    """The entries of `feature_info`. Each names a submodule, and gives the width of its output."""
    held = vars(module).get(FEATURE_INFO)
    levels = getattr(held, "info", held)
    return levels if isinstance(levels, list) and all(map(_is_level, levels)) else []


def _is_level(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("module"), str) and isinstance(entry.get("num_chs"), int)


def get_number(module: nn.Module, attribute: str) -> Any:
    """A module's own attribute, or None. `feature_info` reads as the list of its widths."""
    if attribute == FEATURE_INFO and (levels := feature_levels(module)):
        return [int(level["num_chs"]) for level in levels]
    return counts_in_config(module).get(attribute) if "." in attribute else vars(module).get(attribute)


def set_number(module: nn.Module, attribute: str, value: Any) -> None:
    """The earlier value is not written to, since another model may share it."""
    if attribute == FEATURE_INFO and (levels := feature_levels(module)):
        value = [level | {"num_chs": width} for level, width in zip(levels, value, strict=True)]
        if not isinstance(held := vars(module)[attribute], list):
            wrapper = copy.copy(held)
            wrapper.info, value = value, wrapper
    elif "." in attribute:
        attribute, value = CONFIG, with_counts(vars(module)[CONFIG], {attribute: value})
    vars(module)[attribute] = value
