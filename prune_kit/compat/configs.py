"""Head counts that a layer reads from a config which all layers share. Pickled models name the class."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

CONFIG = "config"


class ConfigView:
    """One layer's view of the shared config, with a few numbers of its own. It sees any later change to the others."""

    def __init__(self, shared: Any, own: dict[str, int]) -> None:
        vars(self).update(own, shared_config=shared)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "shared_config":  # as a copy is made
            raise AttributeError(name)
        return getattr(self.shared_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.shared_config, name, value)


def counts_in_config(module: nn.Module) -> dict[str, int]:
    """The head counts that a layer's forward reads from its config, under names like "config.num_heads"."""
    config, forward = vars(module).get(CONFIG), inspect.unwrap(type(module).forward) if CONFIG in vars(module) else None
    if not inspect.isfunction(forward) or hasattr(module, "save_pretrained"):  # a whole model's config is the real one
        return {}
    names = [
        name for name in forward.__code__.co_names if name.endswith(("head", "heads")) and name not in vars(module)
    ]
    return {f"{CONFIG}.{name}": value for name in names if type(value := getattr(config, name, None)) is int}


def with_counts(config: Any, counts: dict[str, int]) -> ConfigView:
    own = dict(vars(config)) if isinstance(config, ConfigView) else {"shared_config": config}
    return ConfigView(own.pop("shared_config"), own | {key.partition(".")[2]: value for key, value in counts.items()})
