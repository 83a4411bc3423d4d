"""The samples of a call: counting them, taking some, and joining those of several calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from prune_kit.compat.pytorch import tree_flatten, tree_unflatten
from prune_kit.model.copying import map_tensors
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in


def mapped(call: Example, change: Callable[[Tensor], Tensor]) -> Example:
    args, kwargs = map_tensors(change, (call.args, dict(call.kwargs)))
    return dataclasses.replace(call, args=args, kwargs=kwargs)


def bytes_in(call: Example) -> int:
    return sum(tensor.nbytes for tensor in tensors_in((call.args, call.kwargs)))


def is_image_list(value: Any) -> bool:
    """Whether it is a list of [C, H, W] images, which is how detectors take images of different sizes."""
    if not (isinstance(value, list | tuple) and value):
        return False
    return all(isinstance(one, Tensor) and one.ndim == 3 and len(one) <= 4 < min(one.shape[1:]) for one in value)


def samples_in(call: Example) -> int:
    """The length of a list of images, or else of the first tensor that has one."""
    if is_image_list(first := next(iter((*call.args, *call.kwargs.values())), None)):
        return len(first or ())
    tensors = list(tensors_in((call.args, call.kwargs)))
    return next((len(tensor) for tensor in tensors if tensor.ndim), min(len(tensors), 1))


def _inputs(call: Example) -> dict[int | str, Any]:
    return {**dict(enumerate(call.args)), **call.kwargs}  # type: ignore[dict-item]


def shared_inputs(call: Example) -> tuple[int | str, ...]:
    """For `Example.shared`. In another batch, such an input's length may happen to be the number of samples."""
    count = samples_in(call)
    return tuple(
        key for key, value in _inputs(call).items() if isinstance(value, Tensor) and value.shape[:1] != (count,)
    )


def _has_rows(call: Example, value: Any) -> bool:
    """Whether this part of the call is a tensor with a row for each sample."""
    is_shared = any(value is _inputs(call).get(key) for key in call.shared)
    return isinstance(value, Tensor) and value.shape[:1] == (samples_in(call),) and not is_shared


def rows_of(call: Example, rows: slice | Tensor) -> Example:
    def chosen(tensor: Tensor) -> Tensor:
        if not _has_rows(call, tensor):
            return tensor
        return tensor[rows if isinstance(rows, slice) else rows.to(tensor.device, non_blocking=True)]

    def part(value: Any) -> Any:
        if is_image_list(value):
            return type(value)(value[row] for row in torch.arange(len(value))[rows].tolist())
        return map_tensors(chosen, value)

    kwargs = {key: part(value) for key, value in call.kwargs.items()}
    return dataclasses.replace(call, args=tuple(map(part, call.args)), kwargs=kwargs)


def pieces(call: Example, size: int) -> list[Example]:
    return [rows_of(call, slice(start, start + size)) for start in range(0, samples_in(call), size)]


def _leaves(call: Example) -> tuple[list[Any], Any]:
    # The arguments themselves look like a list of images if each is a small batch of sequences.
    return tree_flatten((call.args, dict(call.kwargs)), is_leaf=lambda one: one is not call.args and is_image_list(one))


def are_alike(one: Example, other: Example) -> bool:
    """Whether two calls differ only in their samples, so that they can be joined."""
    (ours, structure), (theirs, other_structure) = _leaves(one), _leaves(other)

    def match(first: Any, second: Any) -> bool:
        if is_image_list(first) or is_image_list(second):
            return is_image_list(first) and is_image_list(second)
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            if _has_rows(one, first) and _has_rows(other, second):
                return (first.shape[1:], first.dtype) == (second.shape[1:], second.dtype)
            return first.dtype == second.dtype and torch.equal(first, second)
        if any(True for _ in tensors_in((first, second))):  # inside an object that can't be taken apart
            return False
        return first is second or (isinstance(first, int | float | str) and first == second)

    return one.call == other.call and structure == other_structure and all(map(match, ours, theirs))


def joined(calls: Sequence[Example]) -> Example:
    """Calls that are alike, as one."""
    if len(calls) == 1:
        return calls[0]
    leaves, structures = zip(*map(_leaves, calls))

    def join(column: Sequence[Any]) -> Any:
        if is_image_list(column[0]):
            return type(column[0])(image for images in column for image in images)
        return torch.cat(list(column)) if _has_rows(calls[0], column[0]) else column[0]

    args, kwargs = tree_unflatten([join(column) for column in zip(*leaves)], structures[0])
    return dataclasses.replace(calls[0], args=args, kwargs=kwargs)


def picked(calls: Sequence[Example], batches: Sequence[Tensor]) -> list[Example]:
    """Each of `batches` has rows of the `joined` calls. That call is never built, since it would be one more copy."""
    if len(calls) == 1:
        return [rows_of(calls[0], rows) for rows in batches]
    leaves, structures = zip(*map(_leaves, calls))

    def pick(column: Sequence[Any]) -> list[Any]:
        if is_image_list(column[0]):
            images = [image for own in column for image in own]
            return [type(column[0])(images[row] for row in rows.tolist()) for rows in batches]
        if not _has_rows(calls[0], column[0]):
            return [column[0]] * len(batches)
        every = [row for tensor in column for row in tensor.split(1)]
        return [torch.cat([every[row] for row in rows.tolist()]) for rows in batches]

    inputs = (tree_unflatten(list(own), structures[0]) for own in zip(*map(pick, zip(*leaves))))
    return [dataclasses.replace(calls[0], args=args, kwargs=kwargs) for args, kwargs in inputs]


def rebatched(calls: Iterable[Example], size: int) -> Iterator[Example]:
    """The same samples in batches of `size`, or fewer where the next call has another shape."""
    waiting: list[Example] = []
    for call in calls:
        if waiting and not are_alike(waiting[0], call):
            yield joined(waiting)
            waiting = []
        waiting.append(call)
        if sum(map(samples_in, waiting)) >= size:
            *full, last = pieces(joined(waiting), size)
            waiting = [last] if samples_in(last) < size else []
            yield from full if waiting else (*full, last)
    if waiting:
        yield joined(waiting)
