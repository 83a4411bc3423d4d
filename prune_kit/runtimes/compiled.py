"""The forward under `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from prune_kit.compat.pytorch import compiling_aside, forget_compiled
from prune_kit.runtimes.backend import Backend
from prune_kit.runtimes.timing import Clock, clock_of

if TYPE_CHECKING:
    from prune_kit.runtimes.runtime import Runtime


class Compiled(Backend):
    """Dynamo counts recompiles by code object, and turns to eager at its limit. None of the user's count is spent.

    Each model is compiled from a code object of its own. The frames after a graph break belong to the user's code all
    the same, so they are forgotten when `running` ends, and compiled again if their model is timed later.
    """

    title, stance, fuses, builds_slowly = "torch.compile", "default", True, True

    def __init__(self, runtime: Runtime, model: nn.Module) -> None:
        super().__init__(runtime, model)
        self._users_frames: list[CodeType] = []
        self._times_forgotten = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
        finally:
            self._times_forgotten += bool(self._users_frames)
            while self._users_frames:
                forget_compiled(self._users_frames.pop())

    def build(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
        def forward() -> object:
            return module(*args, **kwargs)

        own = FunctionType(forward.__code__.replace(), forward.__globals__, closure=forward.__closure__)
        compiled = torch.compile(own, dynamic=False)
        self._compile(compiled)
        return compiled

    def clock(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Clock:
        compiled = self.build(module, args, kwargs)
        timed, compiled_at = clock_of(compiled, self.device), self._times_forgotten

        def seconds() -> float:
            nonlocal compiled_at
            if compiled_at != self._times_forgotten:
                self._compile(compiled)
                compiled()
                compiled_at = self._times_forgotten
            return timed()

        return seconds

    def _compile(self, compiled: Callable[[], object]) -> None:
        def note(code: CodeType) -> None:
            if code.co_filename != Compiled.build.__code__.co_filename:
                self._users_frames.append(code)

        with compiling_aside(note):
            compiled()
