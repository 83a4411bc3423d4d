"""A model's tensors as they are now. Moving or sharding a model can replace them, so they are looked up each time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from operator import getitem
from typing import Any

from torch import Tensor, nn

from prune_kit.compat.fsdp import sharded_modules
from prune_kit.compat.pytorch import own_buffers, own_parameters
from prune_kit.model.naming import tensor_slots


class LiveTensors:
    def __init__(self, model: nn.Module) -> None:
        self._sharded = sharded_modules(model)
        self._slots = {
            name: (own_parameters(module) if key in own_parameters(module) else own_buffers(module), key)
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
