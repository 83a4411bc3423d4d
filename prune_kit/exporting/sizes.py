"""Which sizes of its inputs a file leaves free. The model itself shows which it allows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.model.samples import is_image_list, mapped
from prune_kit.tasks.answer import named_outputs

BATCH, LENGTH, OTHER = "batch", "length", "size"
Axis = tuple[int, int]  # an input's place among the call's tensors, and one of its axes


class FreeSize(NamedTuple):
    """Axes that change together, the size to trace them at, and further ones on which the model runs."""

    kind: str
    axes: list[Axis]
    traced: int
    others: list[int]


def inputs_of(call: Example) -> list[Tensor]:
    return list(tensors_in((call.args, call.kwargs)))


def free_sizes(network: nn.Module, example: Example, dynamic: bool | None, dynamic_batch: bool) -> list[FreeSize]:
    """By default the batch and a text's length. Without `dynamic_batch`, the default is none."""
    if dynamic is False or not (dynamic or dynamic_batch):
        return []
    inputs, batch, sizes = inputs_of(example), _batch_axes(example), []
    if batch and dynamic_batch:
        sizes.append(FreeSize(BATCH, batch, 2, [3]))  # torch.export takes a size of 1 for a constant
        example = traced(example, sizes)
        try:
            example.run(network)
        except Exception as error:  # the user's forward can raise anything
            raise ValueError(
                f"The model does not run at another batch size, so set dynamic_batch to false. {first_line(error)}"
            ) from error
    lengths = {one.shape[1] for one in inputs if one.ndim == 2 and one.dtype in (torch.int64, torch.int32)}
    groups: dict[tuple[str, int], list[Axis]] = defaultdict(list)
    for place, tensor in enumerate(inputs):
        for axis, size in enumerate(tensor.shape):
            if axis == 1 and tensor.ndim <= 3 and size in lengths:
                groups[LENGTH, size].append((place, axis))
            elif dynamic and size > 1 and (place, axis) not in batch:
                groups[OTHER, size].append((place, axis))
    for (kind, size), axes in groups.items():
        # Sizes may be equal by chance, as the channels and the height of a small image are.
        by_axis = [[one for one in axes if one[1] == axis] for axis in sorted({axis for _, axis in axes})]
        for ways in ([axes], by_axis if len(by_axis) > 1 else []):
            found = [FreeSize(kind, way, max(size, 2), _other_sizes(network, example, way, size)) for way in ways]
            if found := [one for one in found if one.others]:
                sizes += found
                break
    return sizes


def traced(example: Example, sizes: Sequence[FreeSize]) -> Example:
    for size in sizes:
        example = _resized(example, size.axes, size.traced)
    return example


def trial_calls(example: Example, sizes: Sequence[FreeSize]) -> list[Example]:
    """Calls that differ from the traced one in one size each, or the example if no size is free."""
    start = traced(example, sizes)
    return [_resized(start, size.axes, other) for size in sizes for other in size.others] or [example]


def _batch_axes(example: Example) -> list[Axis]:
    """The batch axes of the inputs. A scalar, a mask that all samples share and a list of images have none."""
    inputs = inputs_of(example)
    if not inputs or any(map(is_image_list, (*example.args, *example.kwargs.values()))):
        return []
    main = max(inputs, key=Tensor.dim)
    return [(place, 0) for place, one in enumerate(inputs) if one.ndim and one.shape[0] == main.shape[0]]


def _other_sizes(network: nn.Module, example: Example, axes: list[Axis], size: int) -> list[int]:
    """A smaller and a larger one, where the model runs on them. Many networks take only multiples of a stride."""

    def first_that_runs(candidates: Iterable[int]) -> int:
        return next((one for one in candidates if one > 1 and _runs(network, _resized(example, axes, one))), 0)

    found = first_that_runs((size - 1, size // 2)), first_that_runs((max(size, 2) + 1, 2 * size))
    return list(filter(None, found))


def _runs(network: nn.Module, call: Example) -> bool:
    try:
        return not any(output.isnan().any() for output in named_outputs(call.run(network)).values())
    except Exception:  # the user's forward can raise anything
        return False


def _resized(call: Example, axes: Sequence[Axis], size: int) -> Example:
    """The call at another size. Its values are repeated or cut off."""
    inputs = inputs_of(call)

    def change(tensor: Tensor) -> Tensor:
        for axis in [axis for place, axis in axes if inputs[place] is tensor]:
            rows = torch.arange(size, device=tensor.device) % tensor.shape[axis]
            tensor = tensor.index_select(axis, rows) if size != tensor.shape[axis] else tensor
        return tensor

    return mapped(call, change)
