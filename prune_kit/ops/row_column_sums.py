"""row_column_sums: the row and column sums of every [K, C] matrix in filter_l1's flat result."""

import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from prune_kit.ops.launch import NVIDIA, SOURCES, Kernel, Launch, ceil_div, kernels_run_on, table_launches

KERNEL = Kernel(SOURCES / "row_column_sums.cu", "row_column_sums", threads=512)
_MATRIX = struct.Struct("QQIIII")


def row_column_sums(flat: Tensor, shapes: Sequence[tuple[int, int, int]]) -> Tensor:
    """For each (K, C, groups) in turn: K row sums, then groups×C column sums, each over its own group's rows.

    One deterministic launch for float32 on an NVIDIA GPU, unless a gradient is needed.

    Args:
        flat: The [K, C] matrices one after another, such as `filter_l1(weights).flat`.
        shapes: K, C and the number of groups of each matrix.

    Returns:
        All the sums in one vector.

    Raises:
        ValueError: If `flat` has another length than `shapes` describe.

    Example:
        >>> import prune_kit.ops, torch
        >>> prune_kit.ops.row_column_sums(torch.ones(6), [(2, 3, 1)])
        tensor([3., 3., 2., 2., 2.])
    """
    launches, inputs, outputs = plan_row_column_sums(tuple(map(tuple, shapes)))
    if flat.shape != (inputs,):
        raise ValueError(f"the shapes describe {inputs} sums, but flat has shape {tuple(flat.shape)}")
    needs_grad = flat.requires_grad and torch.is_grad_enabled()
    if needs_grad or not (
        NVIDIA and flat.is_cuda and flat.dtype == torch.float32 and kernels_run_on(flat.get_device())
    ):
        return _reference(flat, shapes)
    flat = flat.contiguous()
    output = flat.new_empty(outputs)
    for launch in launches:
        launch(flat.get_device(), flat.data_ptr(), output.data_ptr())
    return output


@functools.lru_cache(maxsize=32)
def plan_row_column_sums(shapes: tuple[tuple[int, int, int], ...]) -> tuple[list[Launch], int, int]:
    """The launches, and the lengths of their input and output."""
    entries, inputs, outputs = [], 0, 0
    for i, (rows, columns, groups) in enumerate(shapes):
        if groups < 1 or rows % groups:
            raise ValueError(f"shapes[{i}] has {rows} rows, which don't divide into {groups} groups")
        column_blocks = ceil_div(groups * columns, 32)
        if blocks := column_blocks + ceil_div(rows, KERNEL.threads // 32):
            entries.append((_MATRIX.pack(inputs, outputs, rows, columns, groups, column_blocks), blocks))
        inputs += rows * columns
        outputs += rows + groups * columns
    return table_launches(KERNEL, entries), inputs, outputs


def _reference(flat: Tensor, shapes: Sequence[tuple[int, int, int]]) -> Tensor:
    parts = [flat[:0]]
    for matrix, (rows, columns, groups) in zip(flat.split([k * c for k, c, _ in shapes]), shapes):
        grouped = matrix.view(groups, rows // groups, columns)
        parts += [grouped.sum(2).flatten(), grouped.sum(1).flatten()]
    return torch.cat(parts)
