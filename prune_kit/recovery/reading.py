"""Reading the user's calibration data, once, as calls of the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from prune_kit.model.copying import map_tensors
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in

# A fit gains nothing from more.
MOST_SAMPLES = 4096
MOST_BYTES = 2**32


def read_calls(source: Iterable[Any], example: Example) -> list[Example]:
    """Data that has a length is sampled throughout, since it is often sorted by class."""
    if isinstance(source, Tensor):
        source = source.split(64)
    if not isinstance(source, Iterable) or isinstance(source, str | Mapping):
        raise TypeError(f"calibration must be an iterable of batches or a DataLoader; got a {type(source).__name__}.")
    calls, samples, size = [], 0, 0
    with torch.random.fork_rng([]):  # a DataLoader draws from the global generator
        torch.default_generator.manual_seed(0)
        for batch in _throughout(source, example):
            call = _as_call(batch, example)
            tensors = list(tensors_in((call.args, call.kwargs)))
            if not tensors:
                raise ValueError(f"A calibration batch holds no tensor: it is a {type(batch).__name__}.")
            if not all(tensor.isfinite().all() for tensor in tensors):
                raise ValueError("A calibration batch holds NaN or infinite values.")
            if samples_in(call):
                # A copy, since a loader may reuse its buffers.
                calls.append(mapped(call, lambda tensor: tensor.detach().to("cpu", copy=True)))
            samples, size = samples + samples_in(call), size + sum(tensor.nbytes for tensor in tensors)
            if samples >= MOST_SAMPLES or size >= MOST_BYTES:
                break
    if not calls:
        raise ValueError("calibration holds no samples.")
    return calls


def _throughout(source: Iterable[Any], example: Example) -> Iterable[Any]:
    """The data in an order whose every beginning covers the whole, if there is more than will be read."""
    if isinstance(source, DataLoader) and source.batch_size and not isinstance(source.dataset, IterableDataset):
        indices = list(islice(source.sampler, 2**24))
        if len(indices) <= MOST_SAMPLES and not _too_large(len(indices), example):
            return source
        settings = {name: getattr(source, name) for name in ("num_workers", "collate_fn", "worker_init_fn")}
        return DataLoader(source.dataset, source.batch_size, sampler=_shuffled(indices, MOST_SAMPLES), **settings)
    if isinstance(source, Sequence) and source:
        first = _as_call(source[0], example)
        samples = len(source) * samples_in(first)
        return _shuffled(source, len(source)) if samples > MOST_SAMPLES or _too_large(samples, first) else source
    return source


def _too_large(samples: int, call: Example) -> bool:
    size = sum(tensor.nbytes for tensor in tensors_in((call.args, call.kwargs)))
    return samples * size > MOST_BYTES * max(samples_in(call), 1)


def _shuffled(items: Sequence[Any], count: int) -> list[Any]:
    return [items[index] for index in torch.randperm(len(items))[:count].tolist()]


def mapped(call: Example, change: Callable[[Tensor], Tensor]) -> Example:
    args, kwargs = map_tensors(change, (call.args, dict(call.kwargs)))
    return dataclasses.replace(call, args=args, kwargs=kwargs)


def samples_in(call: Example) -> int:
    """Along the first axis of the first tensor that has one."""
    tensors = list(tensors_in((call.args, call.kwargs)))
    return next((len(tensor) for tensor in tensors if tensor.ndim), min(len(tensors), 1))


def _as_call(batch: Any, example: Example) -> Example:
    """Take from a batch what the example has, and leave the labels."""
    if isinstance(batch, Example):
        return batch
    args, kwargs = example.args, dict(example.kwargs)
    first = args[0] if args else None
    if isinstance(batch, Mapping) and not isinstance(first, Mapping):
        if isinstance(first, Tensor):
            args = (_input_among(batch, first), *args[1:])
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
        kwargs |= {key: batch[key] for key in kwargs if key in batch}
    elif isinstance(batch, list | tuple) and not (isinstance(first, list | tuple) and isinstance(batch[0], Tensor)):
        wanted = len(args) or (0 if kwargs else 1)
        args = (*batch[:wanted], *args[len(batch) :])
        kwargs |= {} if wanted else dict(zip(kwargs, batch))
    elif args or not kwargs:
        args = (batch, *args[1:])
    else:
        kwargs[next(iter(kwargs))] = batch
    return dataclasses.replace(example, args=args, kwargs=kwargs)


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
