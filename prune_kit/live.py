"""A model's tensors as they are now. Moving or sharding a model can replace them, so they are looked up each time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from operator import getitem
from typing import Any

from torch import Tensor, nn

from prune_kit.naming import tensor_slots
from prune_kit.sharding import sharded_modules


class LiveTensors:
    def __init__(self, model: nn.Module) -> None:
        self._sharded = sharded_modules(model)
        # The module's own dicts, since getattr on a module is too slow for every optimizer step.
        self._slots = {
            name: (module._parameters if key in module._parameters else module._buffers, key)
            for name, (module, key) in tensor_slots(model).items()
        }

    def getter(self, names: Iterable[str]) -> Callable[[], list[Tensor]]:
        """For tensors that are fetched again and again."""
        slots = [self._slots[name] for name in names]
        return partial(self._fetch, [holder for holder, _ in slots], [key for _, key in slots])

    def by_name(self) -> dict[str, Tensor]:
        return dict(zip(self._slots, self.getter(self._slots)()))

    def _fetch(self, holders: list[dict[str, Any]], keys: list[str]) -> list[Tensor]:
        for module in self._sharded:  # a forward with no backward leaves gathered copies in the shards' place
            module.reshard()
        return list(map(getitem, holders, keys))
