"""Traces the inside of PyTorch functions that run several layers in one call."""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from prune_kit.model.attention import can_open, opened_attention


class OpenMode(TorchFunctionMode):
    """A mode that sees the projections and the attention inside `nn.MultiheadAttention` as calls of their own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if can_open(func, kwargs or {}):
            return self.open(args, kwargs or {})
        return self.handle(func, args, kwargs or {})

    def open(self, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            return opened_attention(*args, **kwargs)

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
