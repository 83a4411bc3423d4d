"""Reading the user's calibration data: a sample of it to keep, and the rest as a stream."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from tqdm.auto import tqdm

from prune_kit.calibration.calls import as_call
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.model.samples import bytes_in, mapped, samples_in


class Reader:
    """Data that has a length is sampled throughout, since it is often sorted by class.

    `parameters` are the names that the model's forward takes. The calls are copied to `device`.
    """

    def __init__(
        self,
        source: Iterable[Any],
        example: Example,
        parameters: Sequence[str] = (),
        device: torch.device | str = "cpu",
    ) -> None:
        if isinstance(source, Tensor):
            source = source.split(64)
        if not isinstance(source, Iterable) or isinstance(source, str | Mapping):
            kind = type(source).__name__
            raise TypeError(f"calibration must be an iterable of batches or a DataLoader; got a {kind}.")
        self._source, self._example, self._parameters = source, example, parameters
        self._order: list[Any] | None = None  # the batches of a list, or the indices of a loader's batches
        self._unread: Iterator[Example] = iter(())
        self.samples_left, self.device = 0.0, device

    def sample(self, most_samples: int, most_bytes: int) -> list[Example]:
        calls, samples, size, batches = [], 0, 0, 0
        self._order = _seeded(lambda: self._shuffled(most_samples, most_bytes), 0)
        self._unread = self._calls(self._source if self._order is None else self._in_order(self._order))
        # A bar closes what it was given, and the rest must stay open.
        for call in tqdm(islice(self._unread, None), "Reading", unit="batch", leave=False, delay=2, disable=None):
            calls += [call] * bool(samples_in(call))
            samples, size, batches = samples + samples_in(call), size + bytes_in(call), batches + 1
            if samples >= most_samples or size >= most_bytes:
                self.samples_left = math.inf
                break
        if not calls:
            raise ValueError("calibration holds no samples.")
        if self._order is not None:  # it can be opened again, so its workers need not wait
            self._order, self._unread = self._order[batches:], iter(())
            self.samples_left = len(self._order) * samples / batches
        return calls

    def rest(self) -> Iterator[Example]:
        """What `sample` left. Data with no length goes on from wherever it was last read."""
        return filter(samples_in, self._calls(self._in_order(self._order)) if self._order else self._unread)

    def _shuffled(self, most_samples: int, most_bytes: int) -> list[Any] | None:
        """None if all the data will be read, or if it has no length."""
        source = self._source
        if isinstance(source, DataLoader) and source.batch_size and not isinstance(source.dataset, IterableDataset):
            items, first, each = list(islice(source.sampler, 2**24)), self._example, 1
        elif isinstance(source, Sequence) and source:
            items, first = list(source), as_call(source[0], self._example, self._parameters)
            each = samples_in(first)
        else:
            return None
        if len(items) * each <= min(most_samples, most_bytes * max(samples_in(first), 1) / max(bytes_in(first), 1)):
            return None
        items = [items[index] for index in torch.randperm(len(items)).tolist()]
        if not isinstance(source, DataLoader):
            return items
        return list(BatchSampler(items, source.batch_size or 1, drop_last=False))

    def _in_order(self, order: list[Any]) -> Iterable[Any]:
        if not isinstance(source := self._source, DataLoader):
            return order
        settings = {name: getattr(source, name) for name in ("num_workers", "collate_fn", "worker_init_fn")}
        return DataLoader(source.dataset, batch_sampler=order, **settings)

    def _calls(self, source: Iterable[Any]) -> Iterator[Example]:
        batches, end, count = _seeded(lambda: iter(source), 0), object(), 0
        while (batch := _seeded(lambda: next(batches, end), count := count + 1)) is not end:
            call = as_call(batch, self._example, self._parameters)
            # A copy, since a loader may reuse its buffers.
            call = mapped(call, lambda tensor: tensor.detach().to(self.device, copy=True))
            tensors = list(tensors_in((call.args, call.kwargs)))
            if not tensors:
                raise ValueError(f"A calibration batch holds no tensor: it is a {type(batch).__name__}.")
            if not all(tensor.isfinite().all() for tensor in tensors):
                raise ValueError("A calibration batch holds NaN or infinite values.")
            yield call


def _seeded(read: Any, seed: int) -> Any:
    """A DataLoader and its transforms draw from the global generator, which must stay as the caller had it."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return read()
