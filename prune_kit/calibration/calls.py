"""From a batch, as the user's loader gives it, to a call of the model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.model.padding import MASK_NAME, marks_padding, real_positions
from prune_kit.model.samples import shared_inputs

INPUT_MASKS = re.compile("(attention|attn|padding|pixel)_mask$")


def as_call(batch: Any, example: Example, parameters: Sequence[str] = ()) -> Example:
    """Take from a batch what the example has, and any mask that is among the forward's `parameters`. Labels stay."""
    if isinstance(batch, Example):
        return batch
    args, kwargs = example.args, dict(example.kwargs)
    first = args[0] if args else None
    if isinstance(batch, Mapping) and not isinstance(first, Mapping):
        if isinstance(first, Tensor):
            named = {place: batch[name] for place, name in enumerate(parameters[: len(args)]) if name in batch}
            named[0] = named[0] if 0 in named else _input_among(batch, first)
            args = tuple(named.get(place, value) for place, value in enumerate(args))
        elif not (args or kwargs):
            raise ValueError(
                f"Can't tell how a calibration batch's keys {list(batch)} reach the model. Give example_inputs."
            )
        elif not kwargs.keys() & batch.keys():
            raise ValueError(
                f"A calibration batch has the keys {list(batch)}, but the example is given as "
                f"{list(kwargs) or 'positional arguments'}, so the batch supplies no input. Use the same names."
            )
        elif (main := next((key for key, value in kwargs.items() if isinstance(value, Tensor)), None)) not in batch:
            raise ValueError(f"A calibration batch has the keys {list(batch)}, and lacks the input {main!r}.")
        kwargs = _without_masks(kwargs) | {key: batch[key] for key in kwargs if key in batch}
        kwargs |= _further_masks(batch, [*parameters[: len(args)], *kwargs], parameters)
    elif isinstance(batch, list | tuple) and not (isinstance(first, list | tuple) and isinstance(batch[0], Tensor)):
        wanted = len(args) or (0 if kwargs else 1)
        args = (*batch[:wanted], *args[len(batch) :])
        keys = [] if wanted else _input_keys(kwargs)
        kwargs = (kwargs if wanted else _without_masks(kwargs)) | dict(zip(keys, batch))
        # In (ids, mask, labels), the item after the inputs may be the mask that the forward takes next.
        used = wanted or len(keys)
        for name, value in zip(parameters[used : used + 1], batch[used:]):
            is_mask = marks_padding(name, value) and real_positions(name, value) is not None
            if is_mask and value.shape == getattr(batch[0], "shape", ())[:2]:
                kwargs[name] = value
    elif args or not kwargs:
        args = (batch, *args[1:])
    else:
        kwargs = _without_masks(kwargs) | {_input_keys(kwargs)[0]: batch}
    return dataclasses.replace(example, args=args, kwargs=kwargs)


def _input_keys(kwargs: Mapping[str, Any]) -> list[str]:
    """A setting such as `use_cache=False` takes no item of a batch."""
    return [key for key, value in kwargs.items() if any(True for _ in tensors_in(value))] or list(kwargs)


def _without_masks(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The example's own masks say nothing about another batch. One that all samples share stays."""
    shared = shared_inputs(Example((), kwargs))
    return {key: value for key, value in kwargs.items() if key in shared or not _is_mask(key, value)}


def _input_among(batch: Mapping[str, Any], example: Tensor) -> Tensor:
    kind = (example.ndim, example.shape[1:2], example.is_floating_point())
    fitting = [
        key
        for key, value in batch.items()
        if isinstance(value, Tensor) and (value.ndim, value.shape[1:2], value.is_floating_point()) == kind
    ]
    if len(fitting) != 1:
        raise ValueError(
            f"Can't tell which of a calibration batch's keys {list(batch)} is the input. Pass the inputs alone."
        )
    return batch[fitting[0]]


def _is_mask(key: Any, value: Any) -> bool:
    return isinstance(value, Tensor) and bool(MASK_NAME.search(str(key)))


def _further_masks(batch: Mapping[str, Any], given: Sequence[str], parameters: Sequence[str]) -> dict[str, Tensor]:
    """The batch's masks that the example lacks. One that is not known for an input may be a label, and is left."""
    masks = {}
    for key, value in batch.items():
        if key in given or not _is_mask(key, value):
            continue
        is_known = bool(INPUT_MASKS.search(key))
        if (key in parameters and (is_known or real_positions(key, value) is not None)) or (
            is_known and "**" in parameters
        ):
            masks[key] = value
        elif is_known and len(value.unique()) > 1:
            raise ValueError(
                f"The calibration batches have {key!r}, which the model is not given, so it would take the padding "
                f"for data. Add {key!r} to example_inputs, or leave it out of the batches."
            )
    return masks
