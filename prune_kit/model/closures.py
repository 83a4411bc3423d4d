"""Copies functions that refer to parts of a model. `copy.deepcopy` shares them, so a hook would act on the original."""

from __future__ import annotations

import dis
import weakref
from collections.abc import Container, Iterable
from functools import lru_cache, partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, MethodWrapperType
from typing import Any

_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)


class Closures:
    """Puts an empty twin in `memo` for each function that refers to one of `parts`. `fill` completes the twins.

    What else a function refers to, such as the caller's own list of results, stays shared.
    """

    def __init__(self, functions: Iterable[FunctionType], parts: Container[int], memo: dict[int, Any]) -> None:
        self._parts, self._memo = parts, memo
        self._unfilled: list[FunctionType] = []
        self._cells: dict[int, CellType] = {}  # two functions that share a variable go on sharing it
        for function in functions:
            if self._reaches(function, {}):
                self._twin(function)

    def fill(self) -> None:
        """Call it once the model is copied."""
        while self._unfilled:
            function = self._unfilled.pop()
            twin = self._memo[id(function)]
            for old, new in zip(function.__closure__ or (), twin.__closure__ or ()):
                if new is not old:
                    new.cell_contents = self.rebound(old.cell_contents)
            twin.__defaults__, twin.__kwdefaults__ = self.rebound((function.__defaults__, function.__kwdefaults__))
            vars(twin).update(self.rebound(vars(function)))
            twin.__globals__.update(self.rebound(self._global_parts(function)))

    def rebound(self, value: Any) -> Any:
        """`value`, referring to the copy wherever it referred to the model."""
        if id(value) in self._memo or not self._reaches(value, {}):
            return self._memo.get(id(value), value)
        kind = type(value)
        if kind is FunctionType:
            return self._twin(value)
        if kind is MethodType:
            return MethodType(self.rebound(value.__func__), self.rebound(value.__self__))
        if kind in _METHODS:
            return getattr(self.rebound(value.__self__), value.__name__)
        if kind is weakref.ref:
            return weakref.ref(self.rebound(value()))
        if kind is partial:
            return partial(self.rebound(value.func), *self.rebound(value.args), **self.rebound(value.keywords))
        if kind is dict:
            return {self.rebound(key): self.rebound(item) for key, item in value.items()}
        return kind(map(self.rebound, value)) if kind in (list, tuple, set) else value

    def _twin(self, function: FunctionType) -> FunctionType:
        cells = tuple(
            self._cells.setdefault(id(cell), CellType()) if self._reaches(cell, {}) else cell
            for cell in function.__closure__ or ()
        )
        scope = dict(function.__globals__) if self._global_parts(function) else function.__globals__
        twin = self._memo[id(function)] = FunctionType(function.__code__, scope, function.__name__, None, cells)
        twin.__qualname__, twin.__module__ = function.__qualname__, function.__module__
        self._unfilled.append(function)
        return twin

    def _global_parts(self, function: FunctionType) -> dict[str, Any]:
        """A hook in a script or a notebook names the model as a global."""
        scope = function.__globals__
        return {name: scope[name] for name in _global_names(function.__code__) if id(scope.get(name)) in self._parts}

    def _reaches(self, value: Any, seen: dict[int, Any]) -> bool:
        if id(value) in self._parts or (type(value) is FunctionType and self._global_parts(value)):
            return True
        if id(value) in seen:
            return False
        seen[id(value)] = value
        return any(self._reaches(referent, seen) for referent in _referents(value))


def _referents(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        return (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
    if kind is CellType:
        return () if value == CellType() else (value.cell_contents,)
    if kind in _METHODS:
        return value.__self__, getattr(value, "__func__", None)
    if kind is weakref.ref:
        return (value(),)
    if kind is partial:
        return value.func, value.args, value.keywords
    if kind is dict:
        return (*value, *value.values())
    return value if kind in (list, tuple, set) else ()


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> frozenset[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return frozenset(own).union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
