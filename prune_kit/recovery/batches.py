"""The user's calibration data as calls of the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.compat.pytorch import tree_map_only
from prune_kit.model.copying import device_of
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in

# The data is read once for each layer, and a fit gains nothing from more.
MOST_SAMPLES = 4096
MOST_BYTES_REMEMBERED = 2**30


class Batches:
    """Can be read again and again. `reference` is a float32 scratch copy of the model before this event."""

    def __init__(self, source: Iterable[Any], example: Example, reference: nn.Module) -> None:
        if isinstance(source, Tensor):
            source = source.split(64)
        if not isinstance(source, Iterable) or isinstance(source, str | Mapping):
            raise TypeError(
                f"calibration must be an iterable of batches or a DataLoader; got a {type(source).__name__}."
            )
        self._source, self._example, self.reference = source, example, reference.float()
        self.device = device_of(reference)
        self.outside = example.outside
        self._remembered = self._remember()

    def calls(self, most_samples: int = MOST_SAMPLES) -> Iterator[Example]:
        samples = 0
        for call in self._remembered or self._read():
            yield call
            samples += _samples_in(call)
            if samples >= most_samples:
                return

    def _remember(self) -> list[Example]:
        """Check the data, and keep it unless it is large and can be read again: decoding images is slow."""
        in_memory, calls, size = isinstance(self._source, Sequence), [], 0
        for call in self._read():
            tensors = list(tensors_in((call.args, call.kwargs)))
            if not all(tensor.isfinite().all() for tensor in tensors):
                raise ValueError("A calibration batch holds NaN or infinite values. Nothing was pruned.")
            if not in_memory:
                size += sum(tensor.nbytes for tensor in tensors)
                if size > MOST_BYTES_REMEMBERED and not isinstance(self._source, Iterator):
                    return []
                # A copy, since a loader may reuse its buffers. On the device, since each layer reads it again.
                kept = methodcaller("to", "cpu" if size > MOST_BYTES_REMEMBERED else self.device, copy=True)
                args, kwargs = tree_map_only(Tensor, kept, (call.args, dict(call.kwargs)))
                call = dataclasses.replace(call, args=args, kwargs=kwargs)
            calls.append(call)
        if not calls:
            raise ValueError("calibration holds no samples.")
        return calls

    def _read(self) -> Iterator[Example]:
        samples = 0
        with torch.random.fork_rng([]):  # a DataLoader draws from the global generator
            torch.default_generator.manual_seed(0)
            batches = iter(self._source)
        while samples < MOST_SAMPLES:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(samples)
                batch = next(batches, None)
            if batch is None:
                return
            call = self._as_call(batch)
            if not any(True for _ in tensors_in((call.args, call.kwargs))):
                raise ValueError(f"A calibration batch holds no tensor: it is a {type(batch).__name__}.")
            if count := _samples_in(call):
                samples += count
                yield call

    def _as_call(self, batch: Any) -> Example:
        """Take from a batch what the example has, and leave the labels."""
        if isinstance(batch, Example):
            return batch
        example = self._example
        args, kwargs = example.args, dict(example.kwargs)
        first = args[0] if args else None
        if isinstance(batch, Mapping) and not isinstance(first, Mapping):
            if isinstance(first, Tensor):
                args = (_input_among(batch, first), *args[1:])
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


def _samples_in(call: Example) -> int:
    first = next(tensors_in((call.args, call.kwargs)))
    return len(first) if first.ndim else 1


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
