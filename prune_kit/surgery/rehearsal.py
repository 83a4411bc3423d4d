"""A trial shrink, which finds the widths that a model's code cannot do without."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prune_kit.graph.call import op_name
from prune_kit.graph.channels import FIXED, Ids, Labels
from prune_kit.graph.groups import Graph, Group, units_by_id
from prune_kit.graph.opening import OpenMode
from prune_kit.graph.tracer import SIZED_OPS, Step, Tracer, numbers_in
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.surgery.equivalence import shrink_fault
from prune_kit.surgery.slicing import slicing


def rehearse(
    model: nn.Module, graph: Graph, tracer: Tracer, example: Example, training: list[Example]
) -> dict[Group, str]:
    """The groups that must stay whole, each with what goes wrong otherwise."""
    # A different share for each group, so that code which needs two widths to be equal fails too.
    random = np.random.default_rng(0)
    dropped = {
        group: random.choice(group.units, max(1, int(len(group.units) * random.uniform(0.3, 0.6))), replace=False)
        for group in graph.groups
    }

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
        else:  # an assert, say, or a fault in training
            pending += [groups[len(groups) // 2 :], groups[: len(groups) // 2]]
    return culprits


class _Scout(OpenMode):
    """Runs a narrowed model against its trace, and puts right each size or factor that is off, so as to go on.

    So one run finds all such places, where bisection would take a run or two for each.
    """

    def __init__(self, graph: Graph, tracer: Tracer, keep: np.ndarray) -> None:
        super().__init__()
        self._graph, self._steps, self._keep = graph, tracer.steps, keep
        self._unit_of = units_by_id(graph, tracer.channels)
        self._stays = np.append(keep, True)[self._unit_of]
        self._measured = self._narrowed([*tracer.measured, *tracer.channels.sizes.values()])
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
            if numbers_in(args) != step.numbers:
                self._blame(self._narrowed(step.after[1].values()) & self._measured, f"{step.place} scales by it")
        return func(*args, **kwargs)

    def _resize(self, step: Step, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        wanted, labels = self._shape(*step.after), step.after[1]
        try:
            output = func(*args, **kwargs)
            if output.shape == wanted:
                return output
        except RuntimeError:
            pass
        given = args[-1] if isinstance(args[-1], tuple | list) else args[1:]
        off = [labels[axis] for axis in labels if len(given) == len(wanted) and given[axis] not in (-1, wanted[axis])]
        culprits = self._narrowed(off) or self._narrowed(labels.values())
        self._blame(culprits, f"{step.place} asks for the shape {list(given)}, not {list(wanted)}")
        return args[0].expand(wanted) if op_name(func) == "expand" else args[0].reshape(wanted)

    def _blame(self, groups: Iterable[Group], fault: str) -> None:
        self._found = dict.fromkeys(groups, fault) | self._found
