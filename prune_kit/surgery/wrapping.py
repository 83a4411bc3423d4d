"""Running code around one module's `forward`, on that instance alone. Pickled models name these, so they stay here.

A pair of hooks would not do: a direct call of `forward` skips them, and they have nowhere to keep a call's sizes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from prune_kit.compat.pytorch import in_backward, pre_hooks, uncompiled_function

WRAPPERS = "_prune_kit_wrappers"
Kind = TypeVar("Kind", bound="Wrapper")


class Wrapper:
    """`depth` counts the calls in progress, which tells the layers inside whether they were reached through it."""

    depth = 0

    def __call__(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def inside(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self.depth -= 1

    @property
    def is_running(self) -> bool:
        """Activation checkpointing runs a layer again during the backward pass."""
        return self.depth > 0 or in_backward()


class InnerHook:
    """A forward pre-hook on a layer inside a wrapped module. It goes when its `wrapper` does."""

    def __init__(self, wrapper: Wrapper) -> None:
        self.wrapper = wrapper


def wrapper_of(module: nn.Module, kind: type[Kind]) -> Kind | None:
    return next((one for one in vars(module).get(WRAPPERS, ()) if isinstance(one, kind)), None)


def wrap(module: nn.Module, wrapper: Wrapper) -> None:
    """Wrap the module's forward, in place of any earlier wrapper of the same kind."""
    unwrap(module, type(wrapper))
    own = vars(module)
    if WRAPPERS not in own:
        inner = uncompiled_function(module.forward) or module.forward  # a copy can't look into a compiled function
        own["forward"] = partial(wrapped_forward, module, inner)
        own["forward"].__wrapped__ = inner  # for inspect.signature
    own[WRAPPERS] = (*own.get(WRAPPERS, ()), wrapper)


def unwrap(module: nn.Module, kind: type[Wrapper]) -> None:
    if (wrapper := wrapper_of(module, kind)) is None:
        return
    for hooks in map(pre_hooks, module.modules()):
        for key in [key for key, hook in hooks.items() if isinstance(hook, InnerHook) and hook.wrapper is wrapper]:
            del hooks[key]
    own = vars(module)
    own[WRAPPERS] = tuple(one for one in own[WRAPPERS] if one is not wrapper)
    if not own[WRAPPERS] and getattr(own.get("forward"), "func", None) is wrapped_forward:
        inner = own.pop("forward").args[1]
        del own[WRAPPERS]
        if inner != module.forward:
            own["forward"] = inner


def wrapped_forward(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for wrapper in getattr(module, WRAPPERS):
        forward = partial(wrapper, module, forward)
    return forward(*args, **kwargs)
