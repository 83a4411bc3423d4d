"""Reading the user's calibration data: a sample of it to keep, and the rest as a stream."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from tqdm.auto import tqdm

from prune_kit.calibration.calls import as_call
from prune_kit.model.example import Example
from prune_kit.model.modes import seeded_without_torch
from prune_kit.model.nested import tensors_in
from prune_kit.model.samples import bytes_in, mapped, pieces, samples_in, shared_inputs

PIECE = 64  # samples, of data that comes as one large tensor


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
            source = source.split(PIECE)
        if not isinstance(source, Iterable) or isinstance(source, str | Mapping):
            kind = type(source).__name__
            raise TypeError(f"calibration must be an iterable of batches or a DataLoader; got a {kind}.")
        self._source, self._example, self._parameters = source, example, parameters
        self._order: list[Any] | None = None  # the batches of a list, or the indices of a loader's batches
        self._unread: Iterator[Example] = iter(())
        self._shared: tuple[int | str, ...] | None = None  # as the first batch shows them
        self.samples_left, self.device = 0.0, device

    def sample(self, most_samples: int, most_bytes: int) -> list[Example]:
        calls, samples, size, batches = [], 0, 0, 0
        self._order = _seeded(lambda: self._chosen_order(most_samples, most_bytes), 0)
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

    def split_batches(self) -> bool:
        """Returns whether it could, which takes a list. Only for a model that treats its samples one by one."""
        if is_list := isinstance(self._source, Sequence):
            calls = (as_call(batch, self._example, self._parameters) for batch in self._source)
            self._source = [part for call in calls for part in pieces(replace(call, shared=self._shared or ()), PIECE)]
        return is_list

    def rest(self) -> Iterator[Example]:
        """What `sample` left. Data with no length goes on from wherever it was last read."""
        return filter(samples_in, self._calls(self._in_order(self._order)) if self._order else self._unread)

    def _chosen_order(self, most_samples: int, most_bytes: int) -> list[Any] | None:
        """Shuffled, unless all the data will be read. None for data that can only be iterated."""
        source = self._source
        if isinstance(source, DataLoader) and _is_indexed(source):
            items, first, each = _indices(source), self._example, 1
        elif isinstance(source, Sequence) and source:
            items, first = list(source), as_call(source[0], self._example, self._parameters)
            each = samples_in(first)
        else:
            return None
        if len(items) * each > min(most_samples, most_bytes * max(samples_in(first), 1) / max(bytes_in(first), 1)):
            items = [items[index] for index in torch.randperm(len(items)).tolist()]
        if not isinstance(source, DataLoader):
            return items
        return list(BatchSampler(items, source.batch_size or 1, source.drop_last))

    def _in_order(self, order: list[Any]) -> Iterable[Any]:
        """A loader of our own, since opening the user's would rewind its persistent workers in mid-epoch."""
        if not isinstance(source := self._source, DataLoader):
            return order
        names = "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context"
        return DataLoader(source.dataset, batch_sampler=order, **{name: getattr(source, name) for name in names})

    def _calls(self, source: Iterable[Any]) -> Iterator[Example]:
        batches, end, count = _seeded(lambda: iter(source), 0), object(), 0
        while (batch := _seeded(lambda: next(batches, end), count := count + 1)) is not end:
            call = as_call(batch, self._example, self._parameters)
            # A loader may reuse its buffers, so its batches are copied.
            call = mapped(call, lambda tensor: tensor.detach().to(self.device, copy=not isinstance(source, Sequence)))
            tensors = list(tensors_in((call.args, call.kwargs)))
            if not tensors:
                raise ValueError(f"A calibration batch holds no tensor: it is a {type(batch).__name__}.")
            if not all(map(_is_sound, tensors)):
                raise ValueError("A calibration batch holds NaN or infinite values.")
            self._shared = shared_inputs(call) if self._shared is None else self._shared
            yield replace(call, shared=self._shared)


def _is_sound(tensor: Tensor) -> bool:
    """Finite, or an attention mask of 0 and minus infinity. The sum needs no memory, and mostly settles it."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.sum().isfinite():
        return True
    return bool(tensor.isfinite().all() or ((tensor == 0) | (tensor == -math.inf)).all())


def _is_indexed(loader: DataLoader[Any]) -> bool:
    """A subclass with its own `__iter__` may change each batch, so its data set alone does not tell what it gives."""
    is_plain = type(loader).__iter__ is DataLoader.__iter__
    return is_plain and bool(loader.batch_size) and not isinstance(loader.dataset, IterableDataset)


def _indices(loader: DataLoader[Any]) -> list[Any]:
    """One epoch's. The sampler's own generator stays where it was, and with it the order of the user's next epoch."""
    with ExitStack() as undo:
        if isinstance(generator := getattr(loader.sampler, "generator", None), torch.Generator):
            undo.callback(generator.set_state, generator.get_state())
        return list(islice(loader.sampler, 2**24))


def _seeded(read: Any, seed: int) -> Any:
    """A DataLoader and its transforms draw from the global generators, which must stay as the caller had them."""
    with torch.random.fork_rng([]), seeded_without_torch(seed):
        torch.default_generator.manual_seed(seed)
        return read()
