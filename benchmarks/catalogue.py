"""What categories share: a cost, two clocks, and `compare`, which times strategies on one problem and makes rows."""

import functools
import gc
import os
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

Row = dict[str, Any]
Strategies = Mapping[str, Callable[[], object]]
Samples = dict[str, list[float]]


class Cost(NamedTuple):
    """The least that any strategy must do."""

    bytes_read: int
    bytes_written: int
    operations: int = 0


def chosen(variable: str, known: Sequence[str]) -> list[str]:
    """The names that an environment variable lists, or else all."""
    names = os.environ.get(variable, ",".join(known)).split(",")
    if unknown := set(names) - set(known):
        raise ValueError(f"{variable} has {min(unknown)!r}; choose from {', '.join(known)}.")
    return names


def data_folder() -> Path | None:
    """The folder that `BENCHMARK_DATA` names, with checkouts of data sets and any local copies of models."""
    return Path(os.environ["BENCHMARK_DATA"]) if "BENCHMARK_DATA" in os.environ else None


def failure(error: BaseException) -> Row:
    """For a run that failed, where the others cost too much to lose."""
    traceback.print_exception(error)
    return {"failed": repr(error)}


def device_times(strategies: Strategies, *, repeats: int = 50) -> Samples:
    """Microseconds for each replay of a strategy's CUDA graph, with none of its data in the L2 cache."""
    graphs = {}
    for name, strategy in strategies.items():
        strategy()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            strategy()
        graphs[name].replay()
    # Reading, unlike writing, leaves no dirty lines for the strategy to write back. It also takes long enough for
    # the host to queue the replay behind it.
    eviction = torch.ones(12 * torch.cuda.get_device_properties().L2_cache_size // 4, device="cuda")
    spans = []
    for _ in range(repeats):
        for name, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            eviction.sum()
            start.record()
            graph.replay()
            end.record()
            spans.append((name, start, end))
    torch.cuda.synchronize()
    return {name: [1e3 * start.elapsed_time(end) for own, start, end in spans if own == name] for name in graphs}


def wall_times(
    strategies: Strategies, *, rounds: int = 10, calls: int = 10, resets: Strategies | None = None
) -> Samples:
    """Microseconds from each call until the device is idle. Strategies take turns, since the host's speed drifts.

    A strategy's entry in `resets` runs untimed before each of its calls.
    """
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    samples: Samples = {name: [] for name in strategies}
    for _ in range(rounds):
        for name, strategy in strategies.items():
            for call in range(1 + calls):
                if resets:
                    resets[name]()
                synchronize()
                start = time.perf_counter()
                strategy()
                synchronize()
                if call:  # the first warms up
                    samples[name].append(1e6 * (time.perf_counter() - start))
    return samples


def peak_bytes(call: Callable[[], object]) -> int:
    """The most GPU memory that a call asks for, beyond what was held before it."""
    before = held_bytes()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def held_bytes() -> int:
    gc.collect()
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


@functools.cache
def bandwidth() -> float:
    """Bytes read and written per microsecond by a 2 GiB copy on the GPU."""
    source = torch.randn(2**29, device="cuda")
    target = torch.empty_like(source)
    # Not through a graph, which hands a copy to the slower copy engines.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
    for event in events:
        target.copy_(source)
        event.record()
    torch.cuda.synchronize()
    return 2 * source.nbytes / float(np.median([1e3 * a.elapsed_time(b) for a, b in pairwise(events)]))


def compare(problem: str, samples: Samples, *, cost: Cost | None = None, ours: str | None = None) -> list[Row]:
    """A row for each strategy. A cost adds its rates and the GPU's floor; `ours` adds its time over that strategy's."""
    rows = []
    for strategy, times in samples.items():
        low, median, high = np.percentile(times, [10, 50, 90]).tolist()
        row: Row = {"problem": problem, "strategy": strategy, "p10_us": low, "median_us": median, "p90_us": high}
        if ours:
            row["over_ours"] = median / float(np.median(samples[ours]))
        if cost:
            moved = cost.bytes_read + cost.bytes_written
            floor = moved / bandwidth()
            row |= {"GB/s": moved / median / 1e3, "Gop/s": cost.operations / median / 1e3}
            row |= {"floor_us": floor, "over_floor": median / floor}
        rows.append(row)
    return rows
