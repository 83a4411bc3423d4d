"""A reading order in which the first samples are representative, even if the data is sorted by class."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

Item = TypeVar("Item")
# Multiples of the golden ratio leave the most even gaps, and never line up with a periodic pattern in the data.
_GOLDEN = (5**0.5 - 1) / 2


def spread(items: Sequence[Item]) -> list[Item]:
    """The same items, in an order whose first few are evenly spaced among them."""
    return [items[place] for place in sorted(range(len(items)), key=lambda place: place * _GOLDEN % 1)]


def spread_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader of the same samples in that order. One that decides its own order, such as a stream, stays as it is."""
    is_plain = type(loader).__iter__ is DataLoader.__iter__ and not isinstance(loader.dataset, IterableDataset)
    if not (is_plain and loader.batch_sampler is not None and _has_length(loader)):
        return loader
    if loader.batch_size:
        order = list(loader.sampler)
        order = sorted(order) if all(isinstance(index, int) for index in order) else order
        batches = list(BatchSampler(spread(order), loader.batch_size, loader.drop_last))
    else:
        batches = spread(list(loader.batch_sampler))
    settings = ("num_workers", "collate_fn", "worker_init_fn", "pin_memory", "multiprocessing_context")
    return DataLoader(loader.dataset, batch_sampler=batches, **{name: getattr(loader, name) for name in settings})


def _has_length(loader: DataLoader[Any]) -> bool:
    try:
        return len(loader) > 0
    except TypeError:  # a sampler without end
        return False
