"""Calibration data as batches to fit on, and others that are held out."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prune_kit.compat.pytorch import tree_flatten, tree_unflatten
from prune_kit.graph.tape import Tape
from prune_kit.graph.tracer import count_macs
from prune_kit.model.copying import device_of
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.modes import full_precision
from prune_kit.model.nested import tensors_in
from prune_kit.recovery.gram import Gram
from prune_kit.recovery.reading import mapped, read_calls, samples_in

HELD_OUT_EVERY, MOST_HELD_OUT, HELD_OUT_RUN = 8, 256, 16
MOST_BYTES_ON_DEVICE = 2**30
LARGEST_BATCH = 128
SLOW_MACS, FEW_SAMPLES = 4e8, 32  # 2 cores take about a second for that many samples of such a model
# What one batch's activations may take in float32.
CPU_ACTIVATION_BYTES, GPU_ACTIVATION_BYTES = 2 * 2**30, 12 * 2**30


class Batches:
    """`reference` is a float32 scratch copy of the model before this event.

    Where the model treats samples one by one, they are pooled, and batched anew at a size that suits the device.
    """

    def __init__(self, source: Iterable[Any], example: Example, reference: nn.Module) -> None:
        self.reference, self.device, self.outside = reference.float(), device_of(reference), example.outside
        self.grams: dict[str, Gram] = {}  # filled by moments.py
        calls = read_calls(source, example)
        with full_precision(self.device):
            self._arrange(calls)

    def _arrange(self, calls: list[Example]) -> None:
        self.pool = _pooled(calls)
        if self.pool and not self._treats_samples_alone(self.pool):
            self.pool = None
        first = rows_of(self.pool, slice(2)) if self.pool else calls[0]
        with blaming_the_batch():
            self.tape = Tape(self.reference, first)
            self.sample_macs = count_macs(self.reference, first) / samples_in(first)
        self.sample_bytes = max(self.tape.written_bytes, 1) / samples_in(first)
        if self.pool:
            self._divide(self.pool)
        else:
            self.batch_size, held = samples_in(first), _held_out(len(calls), 1).tolist()
            self.fitted = [call for call, out in zip(calls, held) if not out]
            self.held_out = [call for call, out in zip(calls, held) if out]
        self.samples = sum(map(samples_in, self.fitted))

    def _divide(self, pool: Example) -> None:
        room = CPU_ACTIVATION_BYTES
        if self.device.type == "cuda":
            room = min(GPU_ACTIVATION_BYTES, torch.cuda.get_device_properties(self.device).total_memory // 6)
        self.batch_size = max(1, min(2 * FEW_SAMPLES if self.is_slow else LARGEST_BATCH, int(room / self.sample_bytes)))
        self.batch_size -= self.batch_size % 8 if self.batch_size > 8 else 0
        held = _held_out(samples_in(pool), min(max(samples_in(pool) // 32, 1), HELD_OUT_RUN))
        # Both are shuffled, since an estimate may take only the first few.
        parts = [part.nonzero()[:, 0] for part in (~held, held)]
        parts = [rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))] for rows in parts]
        fits = sum(tensor.nbytes for tensor in tensors_in((pool.args, pool.kwargs))) <= MOST_BYTES_ON_DEVICE
        self.pool, held_out = (
            mapped(rows_of(pool, rows), lambda tensor: tensor.to(self.device if fits else "cpu")) for rows in parts
        )
        self.fitted, self.held_out = (_pieces(part, max(1, self.batch_size // 2)) for part in (self.pool, held_out))

    def _treats_samples_alone(self, pool: Example) -> bool:
        """Not so where the first axis is time, or the nodes of a graph, or where the output is a loss."""
        count = min(samples_in(pool), 4)
        try:
            together, alone = (
                list(tensors_in(rows_of(pool, rows).run(self.reference)))
                for rows in (slice(count), slice(count // 2, count))
            )
            return count > 1 and all(
                len(all_rows) == count and (all_rows[count // 2 :] - some).float().norm() <= 1e-3 * some.float().norm()
                for all_rows, some in zip(together, alone, strict=True)
            )
        except Exception:  # the user's forward can raise anything
            return False

    @property
    def is_slow(self) -> bool:
        """Whether each pass over the data counts, as for a large model on a CPU."""
        return self.device.type == "cpu" and self.sample_macs > SLOW_MACS

    @property
    def brief(self) -> Batches:
        """For an estimate that can do with little data where passes are slow. It then has none held out."""
        if not self.is_slow:
            return self
        few = copy.copy(self.limited(FEW_SAMPLES))
        few.held_out = []
        return few

    @property
    def judging(self) -> list[Example]:
        """The held-out batches. With too little data to spare any, those that are fitted on."""
        return self.held_out or self.fitted

    def probes(self, samples: int, batch_size: int) -> list[Example]:
        """About `samples` of the judging samples, in batches of at most `batch_size` where they can be divided."""
        calls = [piece for call in self.judging for piece in _pieces(call, batch_size)] if self.pool else self.judging
        return _first(calls, samples)

    def affordable(self, cpu_macs: float, fewest: int) -> int:
        """How many samples a pass of that many MACs on a CPU has room for. A GPU is allowed twenty times the work."""
        return max(fewest, int(cpu_macs * (1 if self.device.type == "cpu" else 20) / max(self.sample_macs, 1)))

    def limited(self, samples: int) -> Batches:
        """The same data, with about `samples` to fit on."""
        if samples >= self.samples:
            return self
        fewer = copy.copy(self)
        fewer.fitted = _first(self.fitted, samples)
        return fewer

    def draw(self, size: int, generator: torch.Generator) -> Example:
        """A random batch to train on."""
        if self.pool:
            return rows_of(self.pool, torch.randperm(self.samples, generator=generator)[:size])
        return self.fitted[int(torch.randint(len(self.fitted), (), generator=generator))]


@contextmanager
def blaming_the_batch() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the user's forward can raise anything
        raise ValueError(f"The model does not run on a calibration batch: {first_line(error)}") from error


def _held_out(count: int, run: int) -> Tensor:
    """Runs of neighbours, spread evenly. In sorted data they are then of classes that the fit has not seen."""
    every = max(HELD_OUT_EVERY, math.ceil(count / MOST_HELD_OUT))
    held = torch.arange(count) // run % every == every - 1
    held[-1] |= count > 1 and not held.any()
    return held


def rows_of(call: Example, rows: slice | Tensor) -> Example:
    count = samples_in(call)

    def chosen(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (count,):
            return tensor
        return tensor[rows if isinstance(rows, slice) else rows.to(tensor.device, non_blocking=True)]

    return mapped(call, chosen)


def _first(calls: list[Example], samples: int) -> list[Example]:
    return calls[: int(np.searchsorted(np.cumsum(list(map(samples_in, calls))), samples)) + 1]


def _pieces(call: Example, size: int) -> list[Example]:
    return [rows_of(call, slice(start, start + size)) for start in range(0, samples_in(call), size)]


def _pooled(calls: list[Example]) -> Example | None:
    """All calls as one, if they differ only in the rows of their tensors."""
    leaves, structures = zip(*(tree_flatten((call.args, dict(call.kwargs))) for call in calls))
    if any(structure != structures[0] or call.call != calls[0].call for structure, call in zip(structures, calls)):
        return None
    counts, joined = list(map(samples_in, calls)), []
    for column in zip(*leaves):
        first = column[0]
        if not isinstance(first, Tensor):
            if not all(leaf is first or (isinstance(leaf, int | float | str) and leaf == first) for leaf in column):
                return None
            if any(True for _ in tensors_in(first)):  # inside an object that can't be taken apart
                return None
            joined.append(first)
        elif not all(isinstance(leaf, Tensor) and leaf.dtype == first.dtype for leaf in column):
            return None
        elif all(leaf.shape == (count, *first.shape[1:]) for leaf, count in zip(column, counts)):
            joined.append(torch.cat(column))
        elif all(torch.equal(leaf, first) for leaf in column):
            joined.append(first)
        else:
            return None
    args, kwargs = tree_unflatten(joined, structures[0])
    return dataclasses.replace(calls[0], args=args, kwargs=kwargs)
