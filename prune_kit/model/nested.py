"""Tensors inside whatever a model takes or returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn


def tensors_in(value: Any, depth: int = 8) -> Iterator[Tensor]:
    """Every tensor in nested containers, dataclasses and plain objects."""
    if isinstance(value, Tensor):
        yield value
        return
    if depth == 0 or isinstance(value, nn.Module | type):
        return
    parts: Iterable[Any]
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        parts = getattr(value, "__dict__", {}).values()
    for part in parts:
        yield from tensors_in(part, depth - 1)


def is_images(value: Any) -> bool:
    """Whether `value` can be a batch of images, [N, C, H, W]."""
    return isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point() and min(value.shape[2:]) > 4
