"""Switching off a whole layer that zeros can't, as one that ends in a norm. Pickled models name the class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.surgery.wrapping import Wrapper


class Bypassed(Wrapper):
    """The layer returns what its stand-in will. It keeps its weights, for optimizers and checkpoints."""

    def __init__(self, outputs: int | None) -> None:
        self.outputs = outputs

    def __call__(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        values = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        if torch.is_grad_enabled():  # DDP waits for a gradient for every weight
            values = values + 0 * sum(weight.flatten()[0] for weight in module.parameters() if weight.requires_grad)
        return values if self.outputs is None else (values, *[None] * (self.outputs - 1))
