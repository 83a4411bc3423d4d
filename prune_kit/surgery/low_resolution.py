"""Keeps a decoder's maps small while its own code runs. An enlargement is often a function call, not a module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

SLACK = 1.5  # a side that was rounded up or down on its way still counts as the same resolution
CONCATS = (torch.cat, torch.concat, torch.concatenate)
PAIRWISE = (
    *(torch.add, torch.sub, torch.mul, torch.maximum),
    *(Tensor.add, Tensor.sub, Tensor.mul, Tensor.add_, Tensor.sub_, Tensor.mul_),
    *(Tensor.__add__, Tensor.__sub__, Tensor.__mul__, Tensor.__iadd__, Tensor.__isub__, Tensor.__imul__),
)


class LowResolution(TorchFunctionMode):
    """No map is enlarged beyond `height` and `width`, and a skip connection is pooled to the map that it meets."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate:
            return self._interpolate(*args, **kwargs)
        if func is torch.conv_transpose2d:
            return self._conv_transpose2d(*args, **kwargs)
        if func is torch.pixel_shuffle:
            return self._pixel_shuffle(*args, **kwargs)
        if args and (func is torch.stack or (func in CONCATS and _axis(args, kwargs) in (1, -3))):
            args = (pooled_alike(args[0], broadcasts=False), *args[1:])
        elif func in PAIRWISE and len(args) == 2:
            args = pooled_alike(args, broadcasts=not _sides_clash(*args))
        return func(*args, **kwargs)

    def _is_too_large(self, height: float, width: float) -> bool:
        return height > SLACK * self.height and width > SLACK * self.width

    def _interpolate(self, input: Tensor, size: Any = None, scale_factor: Any = None, *rest: Any, **more: Any) -> Any:
        if input.ndim == 4:
            height, width = input.shape[2], input.shape[3]
            given = _pair(scale_factor if size is None else size)
            wanted = (height * given[0], width * given[1]) if size is None else given
            if wanted[0] > height and self._is_too_large(wanted[0], wanted[1]):
                if SLACK * height > self.height and SLACK * width > self.width:
                    return input
                more = {key: value for key, value in more.items() if key != "recompute_scale_factor"}
                return F.interpolate(input, (self.height, self.width), None, *rest[:2], **more)
        return F.interpolate(input, size, scale_factor, *rest, **more)

    def _conv_transpose2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        """In place of the large result, its average over each cell. That is a conv with the averaged kernel."""
        steps = _pair(stride)
        is_plain = input.ndim == 4 and _pair(dilation) == (1, 1)
        if not (is_plain and self._is_too_large(input.shape[2] * steps[0], input.shape[3] * steps[1])):
            return F.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
        reaches: list[int] = []
        margins: list[int] = []
        for taps, step, cropped in zip(weight.shape[2:], steps, _pair(padding)):
            reach = max((cropped + step - 1) // step, (taps - cropped - 1) // step)  # in cells, to either side
            reaches.append(reach)
            margins = [reach * step - cropped, (reach + 1) * step + cropped - taps, *margins]
        kernel = F.avg_pool2d(F.pad(weight, margins), steps)
        return F.conv_transpose2d(input, kernel, bias, 1, reaches, 0, groups)

    def _pixel_shuffle(self, input: Tensor, upscale_factor: int) -> Tensor:
        if input.ndim == 4 and self._is_too_large(input.shape[2] * upscale_factor, input.shape[3] * upscale_factor):
            return input.unflatten(1, (-1, upscale_factor**2)).mean(2)
        return F.pixel_shuffle(input, upscale_factor)


def _axis(args: Any, kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))


def _pair(value: Any) -> tuple[Any, Any]:
    return (value[0], value[-1]) if isinstance(value, (tuple, list)) else (value, value)


def pooled_alike(values: Sequence[Any], *, broadcasts: bool = True) -> Sequence[Any]:
    """The maps among the `values`, all at the size of the smallest.

    For an op that `broadcasts`, a tensor with a side of one pixel is taken for a gate, and left as it is.
    """

    def is_map(value: Any) -> bool:
        return _has_sides(value) and not (broadcasts and (value.shape[2] == 1 or value.shape[3] == 1))

    smallest = None
    for value in values:
        if is_map(value) and (smallest is None or value.shape[2] < smallest.shape[2]):
            smallest = value
    if smallest is None:
        return values
    return [_pooled(value, smallest.shape[2], smallest.shape[3]) if is_map(value) else value for value in values]


def _has_sides(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4


def _sides_clash(one: Any, other: Any) -> bool:
    """Whether two maps can't be broadcast to one size."""
    if not (_has_sides(one) and _has_sides(other)):
        return False
    return any(a != b and a != 1 and b != 1 for a, b in zip(one.shape[2:], other.shape[2:]))


def _pooled(values: Tensor, height: int, width: int) -> Tensor:
    if values.shape[2] == height and values.shape[3] == width:
        return values
    cell = [max((2 * side + wanted) // (2 * wanted), 1) for side, wanted in zip(values.shape[2:], (height, width))]
    values = F.avg_pool2d(values, cell, ceil_mode=True)
    if values.shape[2] == height and values.shape[3] == width:
        return values
    return F.interpolate(values, (height, width), mode="bilinear")
