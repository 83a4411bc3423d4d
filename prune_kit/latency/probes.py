"""Calibration: narrowed copies of the model, and the time of each op inside them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from tqdm.auto import tqdm

from prune_kit.graph.call import op_name, tensors_in
from prune_kit.graph.groups import Graph
from prune_kit.latency.cache import TimingCache
from prune_kit.latency.model import LatencyModel, fit_to_ops
from prune_kit.latency.subject import Subject
from prune_kit.latency.work import Op, Shape, Work
from prune_kit.widths import Ladder

# The share of each width that a probe keeps, and the alignment that it looks for near there.
PROBES = ((0.87, 8), (0.75, 64), (0.68, 16), (0.58, 1), (0.5, 64), (0.42, 32), (0.33, 8), (0.24, 32), (0.13, 16))
NEAR = 0.07
REPEATS = 5
ENOUGH_SECONDS = 0.03
QUEUEING_CYCLES = 1_000_000  # about 0.5 ms


def rungs(ladder: Ladder, group: int) -> np.ndarray:
    """The units that `group` may keep, widest first."""
    return np.append(ladder.sizes[group], ladder.lower[ladder.group == group])


def probe_widths(graph: Graph, ladder: Ladder) -> list[np.ndarray]:
    """Dense first. Groups of one size get one width, so that repeated layers are timed once."""
    probes = np.tile(graph.sizes, (1 + len(PROBES), 1))
    for index, group in enumerate(graph.groups):
        units = rungs(ladder, index)
        alignments = np.gcd(units * group.channels_per_unit, 64)
        for kept, (share, alignment) in zip(probes[1:], PROBES):
            distance = np.abs(units / units[0] - share)
            kept[index] = units[np.argmin(distance + NEAR * (alignments != alignment))]
    return [np.array(kept) for kept in dict.fromkeys(map(tuple, probes))]


def calibrate(subject: Subject, work: Work, probes: list[np.ndarray]) -> LatencyModel:
    """Time the ops that the cache does not hold, each on the tensors that a real forward gives it."""
    cache, seconds = TimingCache(subject.device), []
    for kept in tqdm(probes, "Timing layers", unit="model", leave=False, disable=None):
        widths = work.widths(kept)
        keys = [f"{op.name} {op.shapes(widths)} {op.settings}" for op in work.ops]
        if missing := [(op, key) for op, key in zip(work.ops, keys) if key not in cache.seconds]:
            model = subject.narrowed(kept)
            with _OpTimer(missing, widths, cache.seconds, subject.device):
                subject.example.run(model)
            cache.save()
        seconds.append([cache.seconds.get(key, np.nan) for key in keys])
    return fit_to_ops(work, probes, np.array(seconds))


class _OpTimer(TorchFunctionMode):
    def __init__(
        self, ops: list[tuple[Op, str]], widths: np.ndarray, seconds: dict[str, float], device: torch.device
    ) -> None:
        super().__init__()
        self._seconds, self._device = seconds, device
        self._calls: Counter[str] = Counter()
        self._wanted: dict[tuple[str, int], tuple[str, list[Shape]]] = {
            (op.name, op.occurrence): (key, op.shapes(widths)) for op, key in ops
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, name = func(*args, **(kwargs or {})), op_name(func)
        outputs = list(tensors_in(output))
        if not outputs:
            return output
        key, shapes = self._wanted.get((name, self._calls[name]), ("", None))
        self._calls[name] += 1
        # Shapes that depend on the data, as after a detector's proposals, may not be the traced ones.
        if key not in self._seconds and shapes == [tensor.shape for tensor in tensors_in((args, kwargs, outputs))]:
            written = {id(tensor) for tensor in outputs}  # repeating an in-place op must not change the forward
            args, kwargs = tree_map_only(Tensor, lambda t: t.clone() if id(t) in written else t, (args, kwargs or {}))
            self._seconds[key] = op_seconds(partial(func, *args, **kwargs), self._device)
        return output


def op_seconds(op: Callable[[], object], device: torch.device) -> float:
    """The least of a few runs of an op that is already warm."""
    samples: list[float] = []
    while len(samples) < REPEATS and sum(samples) < ENOUGH_SECONDS:
        samples.append(_gpu_seconds(op, device) if device.type == "cuda" else wall_seconds(op, device))
    return max(min(samples), 1e-9)


def wall_seconds(call: Callable[[], object], device: torch.device) -> float:
    """From the call until the device is idle."""
    synchronize = partial(torch.accelerator.synchronize, device) if device.type != "cpu" else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def _gpu_seconds(op: Callable[[], object], device: torch.device, calls: int = 3) -> float:
    """The GPU spins while the host queues the calls, so the time to launch them stays out."""
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(QUEUEING_CYCLES)
        start.record()
        for _ in range(calls):
            op()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls
