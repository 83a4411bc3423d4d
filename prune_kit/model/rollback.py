"""Undoing a change that an error or Ctrl-C has left half done."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.compat.fsdp import local


class Rollback(ExitStack):
    """A context manager that undoes changes if its block raises. Call a `keep_` method or `callback` before each.

    Changes are undone in reverse order. Objects keep their identity, so optimizers and tied weights still work.
    """

    def __exit__(self, *exception: Any) -> bool:
        if exception[0] is None:
            self.pop_all()
        return bool(super().__exit__(*exception))

    def keep_entries(self, table: dict[Any, Any]) -> None:
        """Remember a dict's keys and values. For an object's attributes, pass `vars` of it."""
        self.callback(_refill, table, dict(table))

    def keep_values(self, tensors: Iterable[Tensor]) -> None:
        """Remember a copy of tensors that will be changed in place."""
        held = [local(tensor.detach()) for tensor in tensors]
        self.callback(_write_back, held, [tensor.clone() for tensor in held])

    def keep_structure(self, model: nn.Module) -> None:
        """Remember what a Plan changes: modules, hooks, numbers and each tensor's storage. No tensor is copied."""
        for module in model.modules():
            self.callback(object.__setattr__, module, "__class__", type(module))
            for table in (vars(module), *vars(module).values()):
                if isinstance(table, dict):
                    self.keep_entries(table)
        for tensor in (*model.parameters(), *model.buffers()):
            self.callback(_rebind, tensor, tensor.data, tensor.grad if tensor.is_leaf else None)


def _refill(table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    # Untouched tables are left alone, since a dict of the user's may be read-only.
    if list(map(id, (*table, *table.values()))) != list(map(id, (*entries, *entries.values()))):
        table.clear()
        table.update(entries)


@torch.no_grad()
def _write_back(tensors: list[Tensor], copies: list[Tensor]) -> None:
    for tensor, values in zip(tensors, copies):
        tensor.copy_(values)


def _rebind(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    tensor.data = data
    tensor.grad = grad
