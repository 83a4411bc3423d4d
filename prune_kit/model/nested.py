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


def logits_of(output: Any) -> Tensor:
    """A classifier's scores: the output itself, its `logits`, or else its first tensor with more than one axis."""
    if isinstance(output, Tensor) and output.ndim > 1:  # torch 2.11 can't compile the search below
        return output
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    found = next((tensor for tensor in tensors_in((named, output)) if tensor.ndim > 1), None)
    if found is None:
        raise ValueError(f"The model's output, a {type(output).__name__}, holds no scores of shape [samples, classes].")
    return found


def is_images(value: Any) -> bool:
    """Whether `value` can be a batch of images, [N, C, H, W]."""
    return isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point() and min(value.shape[2:]) > 4
