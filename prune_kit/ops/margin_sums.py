"""margins: the row and column sums of every [K, C] block of filter_l1's flat result."""

from collections.abc import Sequence

import torch
from torch import Tensor


def margins(flat: Tensor, shapes: Sequence[tuple[int, int, int]]) -> Tensor:
    """For each (K, C, groups) in turn: K row sums, then groups×C column sums, each over its own group's rows."""
    parts = []
    for block, (rows, columns, groups) in zip(flat.split([k * c for k, c, _ in shapes]), shapes):
        grouped = block.view(groups, rows // groups, columns)
        parts += [grouped.sum(2).flatten(), grouped.sum(1).flatten()]
    return torch.cat(parts)
