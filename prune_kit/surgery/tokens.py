"""Skipping the tokens that a module's outputs don't need. Pickled models name these, so they stay here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from prune_kit.surgery.images import listed
from prune_kit.surgery.modules import keep_first_token
from prune_kit.surgery.wrapping import InnerHook, Wrapper


class FirstTokenReader(Wrapper):
    """Around the module that reads the first token alone. The `modules` inside it skip the others only in its calls.

    A call that returns more than its usual number of `sequences`, such as its hidden states, is made again in full.
    """

    def __init__(self, modules: tuple[str, ...], sequences: int) -> None:
        self.modules, self.sequences = modules, sequences

    def __call__(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = self.inside(forward, *args, **kwargs)
        return forward(*args, **kwargs) if count_sequences(output) > self.sequences else output


class SkipTokens(InnerHook):
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return keep_first_token(module, args, kwargs) if self.wrapper.is_running else None


def count_sequences(output: Any) -> int:
    return len([tensor for tensor in listed(output) if tensor.ndim > 2])
