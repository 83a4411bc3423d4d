"""Finds the smaller sizes at which a model can work on its image, and the edits that each takes."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.compat.pytorch import pre_hooks
from prune_kit.graph.tape import SUMS, ModuleCall, Tape, Value
from prune_kit.graph.tracer import count_macs
from prune_kit.model.copying import scratch_copy
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example, training_calls
from prune_kit.model.naming import is_within, named_modules, named_tensors, plain_name
from prune_kit.model.nested import tensors_in
from prune_kit.surgery.edits import Resample, Resize, SetAttribute
from prune_kit.surgery.equivalence import training_shapes
from prune_kit.surgery.modules import ResizeInput
from prune_kit.surgery.plan import Plan
from prune_kit.tasks.augmentation import MOST_COLOURS

Size = tuple[int, int]
SMALLEST_SIDE, SMALLEST_SHARE = 6, 0.25
MOST_EXTRA_TOKENS = 8  # class and register tokens, which come before the grid
# Only such attributes follow the image. A width or a number of heads may equal its side by chance.
SIZE_WORDS = re.compile("img|image|input_size|input_shape|grid|resolution|patches|seq_len|tokens")


def find_sizes(model: nn.Module, example: Example, tape: Tape) -> tuple[dict[Size, Plan], str | None]:
    """The plan for each size that works, largest first. If there is none, the reason."""
    calls = [call for call in tape.calls if not is_within(plain_name(call.name), example.outside)]
    # Only a module's first image is resized. A pair must stay alike, so a module that takes one at a time is better.
    calls.sort(key=lambda call: len(_images(call)) > 1)
    entries = [(plain_name(call.name), shape) for call in calls for shape in _images(call)]
    if not entries:
        return {}, f"no module is called with a batch of images, [N, C, H, W], of over {SMALLEST_SIDE} pixels a side"
    if any(value and len(value.shape) > 3 and max(value.shape[2:]) > 1 for value in tape.outputs):
        return {}, "an output is a map, such as a mask, whose size or detail follows the image's"
    if tape.selects and any(not value or value.shape[:1] != entries[0][1][:1] for value in tape.outputs):
        return {}, "the outputs are picked by their values, as boxes are, and may be measured in pixels"
    name, given = entries[0][0], (entries[0][1][2], entries[0][1][3])
    hooks = pre_hooks(named_modules(model)[name]).values()
    now = next((hook.after for hook in hooks if isinstance(hook, ResizeInput)), given)
    trial, tables, fault = _Trial(model, example), _position_tables(model, tape, now), "it is too small already"
    for resampled, sets_attributes in [(tables, True)] * bool(tables) + [([], False), ([], True)]:
        plans = {}
        for size in _smaller(now, resampled):
            edits = [replace(table, after=_scaled(table.before, now, size)) for table in resampled]
            attributes = _attributes(model, now, size, edits) if sets_attributes else []
            plan = Plan((*edits, *attributes, Resize(name, given, size)))
            if found := trial.fault(plan):
                fault = f"at {size[0]}×{size[1]}, {found}"
            else:
                plans[size] = plan
        if plans:
            smallest = scratch_copy(model)
            plans[min(plans)].apply(smallest)
            if count_macs(smallest, example) < count_macs(model, example):
                return plans, None
            return {}, "a smaller image saves nothing, as where the model resizes it again"
    return {}, fault


def _images(call: ModuleCall) -> list[torch.Size]:
    shapes = [value.shape for value in call.inputs if value and value.is_float and len(value.shape) == 4]
    return [shape for shape in shapes if shape[1] <= MOST_COLOURS and min(shape[2:]) > SMALLEST_SIDE]


def _scaled(grid: Size, before: Size, after: Size) -> Size:
    return grid[0] * after[0] // before[0], grid[1] * after[1] // before[1]


def _smaller(now: Size, tables: Sequence[Resample]) -> list[Size]:
    """In whole patches, or else in even steps of about a twentieth."""
    short = min(now)
    step = math.lcm(*(now[0] // table.before[0] for table in tables)) if tables else 2 ** max(short.bit_length() - 5, 1)
    sides = range((short - 1) // step * step, max(SMALLEST_SIDE, math.ceil(SMALLEST_SHARE * short)) - 1, -step)
    sizes = [(round(now[0] * side / short / step) * step, round(now[1] * side / short / step) * step) for side in sides]
    # Patches are coarse steps, so the height may also go one step ahead of the width.
    halfway = [(lower[0], upper[1]) for upper, lower in pairwise([now, *sizes])] if tables else []
    return sorted({*sizes, *halfway} - {now}, key=math.prod, reverse=True)


def _position_tables(model: nn.Module, tape: Tape, size: Size) -> list[Resample]:
    """Stored tensors that are added to activations, and have an entry for each patch of the image."""
    constants: dict[Value, set[str]] = {}
    added: set[str] = set()
    for step in tape.steps:
        sources = set(step.stored).union(*(constants.get(value, ()) for value in step.reads))
        if all(value in constants for value in step.reads):
            constants |= dict.fromkeys(step.outputs, sources)
        elif step.name in SUMS:
            added |= sources
    grids = [(size[0] // side, size[1] // side) for side in range(1, min(size)) if not size[0] % side + size[1] % side]
    tensors = named_tensors(model)
    return [table for name in sorted(added) if (table := _as_table(name, tensors[name], grids))]


def _as_table(name: str, tensor: Tensor, grids: Sequence[Size]) -> Resample | None:
    if tensor.ndim == 4:
        planar = ((axis, grid) for axis in (2, 1) for grid in grids if tuple(tensor.shape)[axis : axis + 2] == grid)
        return next((Resample(name, axis, None, grid, grid) for axis, grid in planar), None)
    axis = tensor.ndim - 1 - tensor.is_floating_point()  # embeddings end in their width, and numbers of positions don't
    for grid in grids if axis >= 0 else ():
        if 0 <= (extra := tensor.shape[axis] - math.prod(grid)) <= MOST_EXTRA_TOKENS:
            return Resample(name, axis, extra, grid, grid)
    return None


def _attributes(model: nn.Module, before: Size, after: Size, tables: Sequence[Resample]) -> list[SetAttribute]:
    changes: dict[Any, Any] = {}
    for table in tables:
        changes |= {math.prod(table.before) + extra: math.prod(table.after) + extra for extra in (0, table.prefix or 0)}
    for old, new in [*((table.before, table.after) for table in tables), (before, after)]:
        changes |= {old: new} | ({old[0]: new[0]} if old[0] == old[1] else {})
    edits = []
    for name, module in named_modules(model).items():
        for key, value in vars(module).items():
            numbers = tuple(value) if type(value) in (list, tuple) and all(type(n) is int for n in value) else None
            if SIZE_WORDS.search(key) and (numbers or type(value) is int) and (numbers or value) in changes:
                edits.append(SetAttribute(name, key, type(value)(changes[numbers or value])))
    return edits


class _Trial:
    def __init__(self, model: nn.Module, example: Example) -> None:
        self._model, self._example, self._copy = model, example, scratch_copy(model)
        self._training, _ = training_calls(example, self._copy)
        self._training_shapes = training_shapes(self._copy, self._training)
        self._shapes = self._output_shapes(self._copy)

    def _output_shapes(self, model: nn.Module) -> list[torch.Size]:
        model.eval()
        return [tensor.shape for tensor in tensors_in(self._example.run(model))]

    def fault(self, plan: Plan) -> str | None:
        # One resize replaces another, so that much needs no fresh copy.
        plan.apply(model := self._copy if len(plan.edits) == 1 else scratch_copy(self._model))
        try:
            if self._output_shapes(model) != self._shapes:
                return "its outputs change shape"
            if training_shapes(model, self._training) != self._training_shapes:
                return "its outputs in training change shape"
        except Exception as error:  # the user's forward can raise anything
            return f"it no longer runs ({first_line(error)})"
        return None
