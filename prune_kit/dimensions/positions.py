"""What a model has stored for one size of image: tables of positions, and attributes that state that size."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from prune_kit.graph.tape import SUMS, Tape, Value
from prune_kit.model.naming import named_tensors
from prune_kit.surgery.edits import Resample, SetAttribute
from prune_kit.surgery.images import Size

MOST_EXTRA_TOKENS = 8  # class and register tokens, which come before the grid
# Only such attributes follow the image. A width or a number of heads may equal its side by chance.
SIZE_WORDS = re.compile("img|image|input_size|input_shape|grid|resolution|patches|seq_len|tokens")


def position_tables(model: nn.Module, tape: Tape, size: Size, image_steps: Container[int]) -> list[Resample]:
    """Stored tensors that are added to the image's features, and have an entry for each of its patches."""
    constants: dict[Value, set[str]] = {}
    added: set[str] = set()
    for index, step in enumerate(tape.steps):
        sources = set(step.stored).union(*(constants.get(value, ()) for value in step.reads))
        if all(value in constants for value in step.reads):
            constants |= dict.fromkeys(step.outputs, sources)
        elif step.name in SUMS and index in image_steps:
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


def size_attributes(
    modules: Mapping[str, nn.Module], before: Size, after: Size, tables: Sequence[Resample]
) -> list[SetAttribute]:
    changes: dict[Any, Any] = {}
    for table in tables:
        changes |= {math.prod(table.before) + extra: math.prod(table.after) + extra for extra in (0, table.prefix or 0)}
    for old, new in [*((table.before, table.after) for table in tables), (before, after)]:
        changes |= {old: new} | ({old[0]: new[0]} if old[0] == old[1] else {})
    edits = []
    for name, module in modules.items():
        for key, value in vars(module).items():
            numbers = tuple(value) if type(value) in (list, tuple) and all(type(n) is int for n in value) else None
            if SIZE_WORDS.search(key) and (numbers or type(value) is int) and (numbers or value) in changes:
                edits.append(SetAttribute(name, key, type(value)(changes[numbers or value])))
    return edits
