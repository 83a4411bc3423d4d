"""The user's own function, which returns the seconds of one forward."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor, nn

from prune_kit.model.copying import map_tensors
from prune_kit.runtimes.backend import Backend
from prune_kit.runtimes.timing import Clock


class Function(Backend):
    title, runs_here = "your own function", False
    stance = "default"  # it may compile

    def build(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], float]:
        return partial(self._ask, module, args, kwargs)

    def clock(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Clock:
        return self.build(module, args, kwargs)

    def _ask(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
        assert callable(self.runtime.name)
        args, kwargs = map_tensors(Tensor.clone, (args, kwargs))  # it may write into them
        seconds = self.runtime.name(module, *args, **kwargs)
        message = f"What runtime returns must be the seconds of one forward, above 0; got {seconds!r}."
        if isinstance(seconds, bool) or not isinstance(seconds, Real):
            raise TypeError(message)
        if not 0 < float(seconds) < math.inf:
            raise ValueError(message)
        return float(seconds)
