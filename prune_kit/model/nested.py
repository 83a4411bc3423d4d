"""Tensors inside whatever a model takes or returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

Array = Tensor | np.ndarray


def parts_of(value: Any) -> Iterable[Any]:
    """What a container, a dataclass or a plain object holds."""
    if isinstance(value, nn.Module | type):
        return ()
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return getattr(value, "__dict__", {}).values()


def instances_in(value: Any, kind: Any, depth: int = 8) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif depth:
        for part in parts_of(value):
            yield from instances_in(part, kind, depth - 1)


def tensors_in(value: Any, depth: int = 8) -> Iterator[Tensor]:
    """Every tensor in nested containers, dataclasses and plain objects."""
    return instances_in(value, Tensor, depth)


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
