"""A trial shrink, which finds the widths that a model's code cannot do without."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prune_kit.graph.call import op_name
from prune_kit.graph.channels import FIXED, Ids, Labels
from prune_kit.graph.groups import Graph, Group, units_by_id
from prune_kit.graph.opening import OpenMode
from prune_kit.graph.tracer import MEASURING_OPS, SIZED_OPS, Step, Tracer, numbers_in
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.surgery.equivalence import shrink_fault
from prune_kit.surgery.slicing import slicing


def rehearse(
    model: nn.Module, graph: Graph, tracer: Tracer, example: Example, training: list[Example]
) -> dict[Group, str]:
    """The groups that must stay whole, each with what goes wrong otherwise."""
    # Neighbours of one width lose different numbers, so that code which needs them to be equal fails too.
    random, seen, dropped = np.random.default_rng(0), Counter[int](), {}
    for group in graph.groups:
        size = len(group.units)
        counts = np.random.default_rng(size).permutation(np.arange(max(1, size // 4), size * 2 // 3 + 1))
        dropped[group] = random.choice(group.units, counts[seen[size] % len(counts)], replace=False)
        seen[size] += 1

    def without(groups: Iterable[Group]) -> np.ndarray:
        keep = np.ones(graph.sizes.sum(), dtype=bool)
        for group in groups:
            keep[dropped[group]] = False
        return keep

    culprits: dict[Group, str] = {}
    passed: list[Group] = []
    pending = [graph.groups]
    while pending:
        groups = [group for group in pending.pop() if group not in culprits]
        trial = without(passed + groups)
        if not groups or (fault := shrink_fault(model, graph, trial, example, training)) is None:
            passed += groups
        elif not (pending or passed) and (found := _Scout(graph, tracer, trial).explore(model, example)):
            culprits |= found
            pending.append(groups)
        elif len(groups) == 1:
            culprits[groups[0]] = fault
        else:  # a fault in training, say
            pending += [groups[len(groups) // 2 :], groups[: len(groups) // 2]]
    return culprits


class _Width(int):
    """A narrowed size. Compared with its dense value, as in an assert, it reports that and passes for equal."""

    dense: int
    report: Callable[[], None]

    def __new__(cls, size: int, dense: int, report: Callable[[], None]) -> _Width:
        width = super().__new__(cls, size)
        width.dense, width.report = dense, report
        return width

    def __eq__(self, other: object) -> bool:
        if type(other) is int and other == self.dense:
            self.report()
            return True
        return int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


class _Scout(OpenMode):
    """Runs a narrowed model against its trace, and puts right each size or check that is off, so as to go on.

    So one run finds all such places, where bisection would take a run or two for each.
    """

    def __init__(self, graph: Graph, tracer: Tracer, keep: np.ndarray) -> None:
        super().__init__()
        self._graph, self._steps, self._keep = graph, tracer.steps, keep
        self._unit_of = units_by_id(graph, tracer.channels)
        self._stays = np.append(keep, True)[self._unit_of]
        self._measured = self._narrowed([*tracer.measured, *tracer.channels.sizes.values()])
        self._by_sizes: dict[tuple[int, int], list[Ids]] = {}  # dense and narrowed
        for ids in tracer.measured:
            self._by_sizes.setdefault((len(ids), int(self._stays[ids].sum())), []).append(ids)
        self._calls: Counter[str] = Counter()
        self._found: dict[Group, str] = {}

    def explore(self, model: nn.Module, example: Example) -> dict[Group, str]:
        small = scratch_copy(model)
        slicing(self._graph, self._keep, small).apply(small)
        with suppress(Exception), self:  # what it can't put right is left to bisection
            example.run(small)
        return self._found

    def _narrowed(self, widths: Iterable[Ids]) -> set[Group]:
        units = np.concatenate([[FIXED], *(self._unit_of[ids[~self._stays[ids]]] for ids in widths)])
        return {self._graph.groups[index] for index in np.unique(self._graph.group_of_unit[units[1:]])}

    def _shape(self, dense: torch.Size, labels: Labels) -> tuple[int, ...]:
        return tuple(int(self._stays[labels[axis]].sum()) if axis in labels else n for axis, n in enumerate(dense))

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op_name(func)
        self._calls[name] += 1
        step = self._steps.get((name, self._calls[name]))
        if step and args and isinstance(args[0], Tensor) and args[0].shape == self._shape(*step.before):
            if name in SIZED_OPS:
                return self._resize(step, func, args, kwargs)
            if name in MEASURING_OPS:
                return self._measure(step, args, kwargs)
            if numbers_in(args) != step.numbers:
                self._blame(self._narrowed(step.after[1].values()) & self._measured, f"{step.place} scales by it")
        return func(*args, **kwargs)

    def _measure(self, step: Step, args: Any, kwargs: dict[str, Any]) -> Any:
        sizes, (dense, labels) = list(args[0].shape), step.before
        for axis, ids in labels.items():
            if sizes[axis] != dense[axis]:
                fault = f"{step.place} compares it with {dense[axis]}"
                sizes[axis] = _Width(sizes[axis], dense[axis], partial(self._blame, self._narrowed([ids]), fault))
        asked = args[1] if len(args) > 1 else kwargs.get("dim")
        return torch.Size(sizes) if asked is None else sizes[asked]

    def _resize(self, step: Step, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        wanted, labels = self._shape(*step.after), step.after[1]
        try:
            output = func(*args, **kwargs)
            if output.shape == wanted:
                return output
        except RuntimeError:
            pass
        given = [int(size) for size in (args[-1] if isinstance(args[-1], tuple | list) else args[1:])]
        off = [axis for axis, size in enumerate(wanted) if len(given) == len(wanted) and given[axis] not in (-1, size)]
        culprits = self._narrowed(labels[axis] for axis in off if axis in labels)
        for axis in () if culprits else off:  # the size may be that of another tensor
            culprits |= self._narrowed(self._by_sizes.get((step.after[0][axis], given[axis]), ()))
        culprits = culprits or self._narrowed(labels.values())
        self._blame(culprits, f"{step.place} asks for the shape {given}, not {list(wanted)}")
        return args[0].expand(wanted) if op_name(func) == "expand" else args[0].reshape(wanted)

    def _blame(self, groups: Iterable[Group], fault: str) -> None:
        self._found = dict.fromkeys(groups, fault) | self._found
