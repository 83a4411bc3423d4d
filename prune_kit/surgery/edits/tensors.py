"""The edits of a tensor. They also apply to others of its shape, such as its momentum."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Slice:
    """Keep the positions `kept[axis]` of a tensor."""

    name: str
    kept: dict[int, Tensor]

    def edited(self, values: Tensor) -> Tensor:
        for axis, positions in self.kept.items():
            if values.shape[axis] > 1:  # a factored second moment has already summed some axes away
                values = values.index_select(axis, positions.to(values.device))
        return values


@dataclass(frozen=True)
class Resample:
    """Bring a table of positions from the grid `before` to the grid `after`.

    The grid lies along `axis` and the next, or if `prefix` is given, flat along `axis` after that many other tokens.
    """

    name: str
    axis: int
    prefix: int | None
    before: tuple[int, int]
    after: tuple[int, int]

    def edited(self, values: Tensor) -> Tensor:
        if self.prefix is None:
            return self._on_grid(values) if values.shape[self.axis :][:2] == self.before else values
        if values.shape[self.axis] != self.prefix + math.prod(self.before):  # done already, or summed away
            return values
        if not values.is_floating_point():  # the numbers of the positions
            return values.narrow(self.axis, 0, self.prefix + math.prod(self.after))
        others, grid = values.tensor_split([self.prefix], self.axis)
        grid = self._on_grid(grid.unflatten(self.axis, self.before)).flatten(self.axis, self.axis + 1)
        return torch.cat([others, grid], self.axis)

    def _on_grid(self, values: Tensor) -> Tensor:
        planes = values.movedim((self.axis, self.axis + 1), (-2, -1))
        small = F.interpolate(planes.reshape(1, -1, *self.before).float(), self.after, mode="bicubic")
        # Bicubic overshoots, and an optimizer's second moment must not turn negative.
        small = small.to(values.dtype).clamp(values.min(), values.max())
        return small.view(*planes.shape[:-2], *self.after).movedim((-2, -1), (self.axis, self.axis + 1))
