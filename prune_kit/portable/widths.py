"""The fields of a config that set widths, such as one MLP width for all layers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from prune_kit.graph.groups import Graph, Tie
from prune_kit.model.naming import is_within, named_tensors
from prune_kit.portable.trials import Trials
from prune_kit.storage.pretrained.rebuilding import Shapes
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.slicing import slicing

# A config may refuse or round a value. A field with at most this many levels, such as a head count, has each tried.
FEW_LEVELS = 32


@dataclass(frozen=True)
class WidthField:
    """Config fields, with their current `values`, that shrink in proportion to the groups of `tie`."""

    values: dict[str, int]
    tie: Tie

    def at(self, level: int) -> dict[str, int]:
        return {path: value * level // self.tie.whole for path, value in self.values.items()}

    def level_in(self, plan: Plan, graph: Graph) -> int:
        """The field's level after `plan`, read from the first of its groups that the plan does not remove."""
        for axis in graph.axes:
            for index in set(graph.positions_per_unit(axis)).intersection(self.tie.groups):
                if not is_within(axis.tensor, plan.removed):
                    units = graph.groups[index].units
                    places = plan.state_dict()["kept"].get(axis.tensor, {}).get(axis.axis)
                    left = np.isin(units, axis.units if places is None else axis.units[places.cpu().numpy()]).sum()
                    return int(left) * self.tie.whole // len(units)
        return self.tie.whole


def find_width_fields(trials: Trials, graph: Graph) -> tuple[list[WidthField], dict[int, str]]:
    """The width fields that pass a trial cut, and by group, the reason why any other field failed."""
    found: list[WidthField] = []
    faults: dict[int, str] = {}
    taken = {
        index for axis in graph.axes if axis.tensor not in trials.dense for index in graph.positions_per_unit(axis)
    }
    for values in _candidates(trials, graph, taken):
        if (field := _width_field(trials, graph, values, taken)) is None:
            continue
        levels = field.tie.levels
        keep = _some_units(graph, field.tie, level := levels[len(levels) // 2])
        if fault := trials.fault(slicing(graph, keep, trials.root), field.at(level)):
            faults |= dict.fromkeys(field.tie.groups, f"with a smaller {' and '.join(values)}, {fault}")
        else:
            found.append(field)
            taken.update(field.tie.groups)
    return found, faults


def _candidates(trials: Trials, graph: Graph, taken: set[int]) -> Iterator[dict[str, int]]:
    """Yield single fields, then pairs of fields and unset fields for the groups that are not yet in `taken`."""
    numbers = trials.numbers()
    given = {path: value for path, value in numbers.items() if value is not None}
    yield from ({path: value} for path, value in given.items())
    for dimension, size in dict.fromkeys((group.dimension, len(group.units)) for group in graph.groups):
        alike = {i for i, one in enumerate(graph.groups) if (one.dimension, len(one.units)) == (dimension, size)}
        if dimension == "heads":  # as key-value heads go with their query heads
            pairs = combinations([path for path, value in given.items() if value % size == 0], 2)
            others = [{path: given[path] for path in pair} for pair in pairs if size in map(given.get, pair)]
        else:  # an unset field stands for a default width
            width = graph.groups[min(alike)].width
            others = [{path: width} for path, value in numbers.items() if value is None]
        yield from (values for values in others if alike - taken)


def _width_field(trials: Trials, graph: Graph, values: dict[str, int], taken: set[int]) -> WidthField | None:
    """A `WidthField` for these fields, if smaller values narrow some groups and change nothing else."""
    shared = {math.gcd(size, *values.values()) for index, size in enumerate(graph.sizes.tolist()) if index not in taken}
    for divisor in sorted({next(prime for prime in range(2, one + 1) if one % prime == 0) for one in shared - {1}}):
        shapes = trials.shapes({path: value // divisor for path, value in values.items()})
        if shapes is None or shapes.keys() != trials.dense.keys():
            continue
        changed = [
            axis for axis in graph.axes if axis.tensor in shapes and shapes[axis.tensor][axis.axis] != len(axis.units)
        ]
        groups = sorted({index for axis in changed for index in graph.positions_per_unit(axis)})
        whole = math.gcd(*values.values(), *graph.sizes[groups].tolist())
        is_odd_pair = len(values) > 1 and any(graph.groups[index].dimension != "heads" for index in groups)
        if not groups or taken.intersection(groups) or whole % divisor or is_odd_pair:
            continue
        field = WidthField(values, Tie(tuple(groups), whole, (whole // divisor,)))
        if shapes == _expected(trials, graph, field.tie, whole // divisor):
            return replace(field, tie=replace(field.tie, levels=_levels(trials, graph, field)))
    return None


def _levels(trials: Trials, graph: Graph, field: WidthField) -> tuple[int, ...]:
    def works(level: int) -> bool:
        return trials.shapes(field.at(level)) == _expected(trials, graph, field.tie, level)

    if (whole := field.tie.whole) <= FEW_LEVELS:
        return tuple(filter(works, range(whole - 1, 0, -1)))
    steps = (step for step in 2 ** np.arange(whole.bit_length() - 1) if whole % step == 0)
    step = next((int(step) for step in steps if works(whole - int(step))), None)
    return tuple(range(whole - step, 0, -step)) if step else field.tie.levels


def _some_units(graph: Graph, tie: Tie, level: int) -> np.ndarray:
    """A keep-mask of scattered units, so that code which depends on a unit's position fails the trial."""
    keep, random = np.ones(graph.sizes.sum(), dtype=bool), np.random.default_rng(0)
    for index in tie.groups:
        units = graph.groups[index].units
        keep[[units[0], *random.permutation(units[1:])][: len(units) - len(units) * level // tie.whole]] = False
    return keep


def _expected(trials: Trials, graph: Graph, tie: Tie, level: int) -> Shapes:
    keep, shapes = np.append(_some_units(graph, tie, level), True), dict(trials.dense)
    tensors, names = named_tensors(trials.root), defaultdict(list)
    for name in tensors.keys() & shapes.keys():  # a tied tensor has several names
        names[id(tensors[name])].append(name)
    for axis in graph.axes:
        for name in names[id(tensors[axis.tensor])]:
            shape = shapes[name]
            shapes[name] = (*shape[: axis.axis], int(keep[axis.units].sum()), *shape[axis.axis + 1 :])
    return shapes
