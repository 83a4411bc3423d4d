"""Scaling images, and the masks that go with them, inside whatever a module takes or returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from prune_kit.ops.resizing import resize

Size = tuple[int, int]


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`value` with each tensor changed. Unlike a pytree's map, this compiles for any library's containers."""
    if isinstance(value, Tensor):
        return change(value)
    parts: dict[Any, Any]
    if isinstance(value, dict):
        parts = dict(value.items())
    elif isinstance(value, (list, tuple)):
        parts = dict(enumerate(value))
    elif hasattr(type(value), "__dataclass_fields__"):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    else:
        return value
    changed = [False]

    def noting(tensor: Tensor) -> Tensor:
        result = change(tensor)
        changed[0] = changed[0] or result is not tensor
        return result

    parts = {key: mapped(part, noting) for key, part in parts.items()}
    if not changed[0]:
        return value
    if type(value) is dict:
        return parts
    if isinstance(value, (list, tuple)):
        kind: Any = type(value)
        return kind(*parts.values()) if hasattr(value, "_fields") else kind(parts.values())
    return type(value)(**parts)


def listed(value: Any) -> list[Tensor]:
    """The tensors that `mapped` reaches, in its order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    mapped(value, note)
    return found


def holds_pixels(values: Tensor) -> bool:
    return values.ndim == 4 and (values.is_floating_point() or values.dtype == torch.uint8)


def largest_image(value: Any) -> Tensor | None:
    """The first of the [N, C, H, W] tensors with the most pixels."""
    found = None
    for tensor in listed(value):
        if holds_pixels(tensor) and (found is None or _area(tensor) > _area(found)):
            found = tensor
    return found


def _area(images: Tensor) -> int:
    return images.shape[2] * images.shape[3]


def scaled_size(size: Sequence[int], before: Size, after: Size, multiple: int) -> Size:
    """`size` scaled as `before` is to `after`, to the nearest multiple."""
    height, width = (
        max((size[axis] * after[axis] + before[axis] * multiple // 2) // (before[axis] * multiple), 1) * multiple
        for axis in (0, 1)
    )
    return height, width


def working_size(size: Sequence[int], before: Size, after: Size, multiple: int) -> Size | None:
    """The `scaled_size`, or None for an image that has the size `after` already.

    An export keeps only one side of a branch. So where it leaves the sizes free, arithmetic does the choosing.
    """
    if not is_free(*size):
        return None if size[0] == after[0] and size[1] == after[1] else scaled_size(size, before, after, multiple)
    rows, columns = size[0] - after[0], size[1] - after[1]
    is_small = 1 // (1 + rows * rows + columns * columns)  # min and max trace far more slowly, and abs can't be saved
    (height, width), twice = (scaled_size(one, before, after, multiple) for one in (size, after))
    return height + is_small * (after[0] - twice[0]), width + is_small * (after[1] - twice[1])


def is_free(*sides: int) -> bool:
    """Whether an export leaves any of these open. torch.compile may branch on them, since it checks each call."""
    return torch.compiler.is_exporting() and not all(map(has_static_value, sides))


def scaled_image(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize with no antialiasing, which would be slower and has measured less accurate."""
    if images.is_floating_point():
        return resize(images, size)
    return resize(images.float(), size).round().to(images.dtype)


def scaled_map(values: Tensor, size: Sequence[int]) -> Tensor:
    """Along the last two axes. Whole numbers and flags are labels, so each takes its nearest neighbour's value."""
    if not is_free(*values.shape[-2:], *size) and values.shape[-2] == size[0] and values.shape[-1] == size[1]:
        return values
    if values.is_floating_point():
        if values.ndim == 4:
            return resize(values, size)
        planes = values.reshape(values.shape[0], -1, values.shape[-2], values.shape[-1])
        return resize(planes, size).reshape(*values.shape[:-2], *size)
    for axis in (-2, -1):
        centres = 2 * torch.arange(size[axis], device=values.device) + 1
        values = values.index_select(axis, centres * values.shape[axis] // (2 * size[axis]))
    return values


def with_images_scaled(inputs: Any, image: Tensor, size: Size) -> Any:
    """`image` and all else among the `inputs` that has its height and width, such as a pixel mask."""

    def scaled(tensor: Tensor) -> Tensor:
        if tensor.ndim < 3 or tensor.shape[-2] != image.shape[-2] or tensor.shape[-1] != image.shape[-1]:
            return tensor
        is_picture = tensor is image or (holds_pixels(tensor) and tensor.shape[1] > 1)
        return scaled_image(tensor, size) if is_picture else scaled_map(tensor, size)

    return mapped(inputs, scaled)
