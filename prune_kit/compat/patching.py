"""Wrapping a method of one object, for the few points at which Lightning has no hook."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def wrapped(owner: Any, method: str, wrapper: Callable[..., Any]) -> Any:
    """A context in which calls of the method go to `wrapper`, with the original as the first argument."""
    return replaced(owner, **{method: partial(wrapper, getattr(owner, method))})


def runs_step_hooks(optimizer: Any) -> bool:
    """`Optimizer.__init__` is what makes a class's step run hooks, and wrappers often skip it."""
    return getattr(type(optimizer).step, "hooked", False) and hasattr(optimizer, "_optimizer_step_pre_hooks")
