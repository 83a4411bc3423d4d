"""Narrowed copies of the model, and the time of each op inside them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from prune_kit.compat.pytorch import spin_gpu, tree_map_only
from prune_kit.graph.call import op_name
from prune_kit.graph.opening import OpenMode
from prune_kit.latency.cache import TimingCache
from prune_kit.latency.model import LatencyModel, fit_to_ops
from prune_kit.latency.variants import Variants
from prune_kit.latency.workload import Op, Shape, Workload
from prune_kit.model.nested import tensors_in
from prune_kit.runtimes.timing import wall_seconds

REPEATS = 5
ENOUGH_SECONDS = 0.03
QUEUEING_CYCLES = 1_000_000  # about 0.5 ms


def time_ops(variants: Variants, workload: Workload, probes: list[np.ndarray]) -> LatencyModel:
    """Time the ops that the cache does not hold, each on the tensors that a real forward gives it."""
    cache, seconds = TimingCache(variants.device), []
    for kept in tqdm(probes, "Timing layers", unit="model", leave=False, disable=None):
        widths = workload.widths(kept)
        keys = [f"{op.name} {op.shapes(widths)} {op.settings}" for op in workload.ops]
        if missing := [(op, key) for op, key in zip(workload.ops, keys) if key not in cache.seconds]:
            model = variants.narrowed(kept)
            with _OpTimer(missing, widths, cache.seconds, variants.device):
                variants.example.run(model)
            cache.save()
        seconds.append([cache.seconds.get(key, np.nan) for key in keys])
    return fit_to_ops(workload, probes, np.array(seconds))


class _OpTimer(OpenMode):
    def __init__(
        self, ops: list[tuple[Op, str]], widths: np.ndarray, seconds: dict[str, float], device: torch.device
    ) -> None:
        super().__init__()
        self._seconds, self._device = seconds, device
        self._calls: Counter[str] = Counter()
        self._wanted: dict[tuple[str, int], tuple[str, list[Shape]]] = {
            (op.name, op.occurrence): (key, op.shapes(widths)) for op, key in ops
        }

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output, name = func(*args, **kwargs), op_name(func)
        outputs = list(tensors_in(output))
        if not outputs:
            return output
        key, shapes = self._wanted.get((name, self._calls[name]), ("", None))
        self._calls[name] += 1
        # Shapes that depend on the data, as after a detector's proposals, may not be the traced ones.
        if key not in self._seconds and shapes == [tensor.shape for tensor in tensors_in((args, kwargs, outputs))]:
            written = {id(tensor) for tensor in outputs}  # repeating an in-place op must not change the forward
            args, kwargs = tree_map_only(Tensor, lambda t: t.clone() if id(t) in written else t, (args, kwargs))
            self._seconds[key] = op_seconds(partial(func, *args, **kwargs), self._device)
        return output


def op_seconds(op: Callable[[], object], device: torch.device) -> float:
    """The shortest time of a few runs of an op that is already warmed up."""
    samples: list[float] = []
    while len(samples) < REPEATS and sum(samples) < ENOUGH_SECONDS:
        samples.append(_gpu_seconds(op, device) if device.type == "cuda" else wall_seconds(op, device))
    return max(min(samples), 1e-9)


def _gpu_seconds(op: Callable[[], object], device: torch.device, calls: int = 3) -> float:
    """Time an op without its launch overhead, by keeping the GPU busy while the CPU queues the calls."""
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        spin_gpu(QUEUEING_CYCLES)
        start.record()
        for _ in range(calls):
            op()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls
