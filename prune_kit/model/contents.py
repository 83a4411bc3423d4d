"""What a deep copy of a model would reach, sorted by how each thing must be treated."""

from __future__ import annotations

import copyreg
import io
import threading
import weakref
from collections import OrderedDict
from collections.abc import Container, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from prune_kit.compat.pytorch import uncompiled_function

_CONSTANTS = (str, int, float, type(None), bytes, type, weakref.ref, property, CodeType, BuiltinFunctionType)
_SCALARS, _TABLES = {str, int, bool, float, type(None)}, {dict, OrderedDict, set}
_RESOURCES = (Dataset, DataLoader, io.IOBase, threading.Thread, ModuleType)


# Bit flags for what an object contains.
_NOTHING, _RESOURCE, _MODEL_PART = 0, 1, 2


class Contents:
    """Walks the model as `copy.deepcopy` would, but not into the objects whose ids are in `replaced`.

    `shared` must not be duplicated: data, whatever refuses a copy (a lock, a generator, a connection), and the objects
    around those, unless they also hold tensors or modules. Half a copy of a writer would close the original's file.
    """

    def __init__(self, model: nn.Module, replaced: Container[int]) -> None:
        self.shared: list[Any] = []
        self.functions: list[FunctionType] = []
        self.activations: list[Tensor] = []
        self.mutable: dict[int, Any] = {}
        self.empty: dict[int, Any] = {}
        self._replaced = replaced
        self._seen: dict[int, tuple[Any, int]] = {}  # the reference stops Python from reusing the object's id
        self._visit(model)

    def _visit(self, value: Any) -> int:
        if type(value) in weakref.ProxyTypes or isinstance(value, _CONSTANTS):
            return _NOTHING
        if id(value) not in self._seen:
            own = _MODEL_PART if isinstance(value, Tensor | nn.Module) else _NOTHING
            self._seen[id(value)] = value, own
            if not isinstance(value, tuple | frozenset | FunctionType | MethodType):
                self.mutable[id(value)] = value
            if id(value) not in self._replaced:
                self._seen[id(value)] = value, own | self._look_into(value)
        return self._seen[id(value)][1]

    def _look_into(self, value: Any) -> int:
        if isinstance(value, dict):
            return self._visit_all([*value.values(), *getattr(value, "__dict__", {}).values()])
        if isinstance(value, list | tuple | set | frozenset):
            return self._visit_all(value)
        if isinstance(value, nn.Module):
            return self._visit_module(value)
        if isinstance(value, Tensor):
            self.activations += [] if value.is_leaf else [value]
            return _NOTHING
        if isinstance(value, FunctionType):
            if (original := uncompiled_function(value)) is not None:
                return self._visit(original)
            self.functions.append(value)
            return _NOTHING
        if isinstance(value, MethodType):
            return self._visit(value.__self__)
        holds = _RESOURCE if _is_resource(value) else self._visit_state(value)
        if holds == _RESOURCE:
            self.shared.append(value)
            del self.mutable[id(value)]
        return holds

    def _visit_module(self, module: nn.Module) -> int:
        """A fast path for modules, whose attributes are mostly numbers and empty tables of hooks."""
        self.mutable[id(vars(module))] = vars(module)
        for value in vars(module).values():
            if type(value) in _TABLES and not value and id(value) not in self._replaced:
                self.mutable[id(value)] = self.empty[id(value)] = value
            elif type(value) not in _SCALARS:
                self._visit(value)
        return _MODEL_PART

    def _visit_state(self, value: Any) -> int:
        if hasattr(type(value), "__deepcopy__") or type(value) in copyreg.dispatch_table:
            return _NOTHING
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:  # each kind of resource raises its own error
            return _RESOURCE
        if isinstance(recipe, str):
            return _NOTHING
        return self._visit_all([*recipe[1:3], *(item for items in recipe[3:5] for item in items or ())])

    def _visit_all(self, values: Iterable[Any]) -> int:
        holds = _NOTHING
        for value in values:
            if type(value) not in _SCALARS:
                holds |= self._visit(value)
        return holds


def is_bare(value: Any) -> bool:
    """A number, a string or an empty table of hooks, as most of a module's attributes are."""
    return type(value) in _SCALARS or (type(value) in _TABLES and not value)


def _is_resource(value: Any) -> bool:
    """A Trainer and a data module both have `train_dataloader`. Not every library's data set derives from PyTorch's."""
    kind = type(value)
    return isinstance(value, _RESOURCES) or hasattr(kind, "train_dataloader") or kind.__name__.endswith("Dataset")
