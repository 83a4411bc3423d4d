"""PyTorch's own forward, op by op."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from prune_kit.runtimes.backend import Backend


class Eager(Backend):
    title, waits_for_host = "eager PyTorch", True

    def build(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
        return partial(module, *args, **kwargs)
