"""Timing whole models under each runtime, and comparing two timings."""

from __future__ import annotations

import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from prune_kit.compat.pytorch import many_recompiles
from prune_kit.exporting.onnx import OnnxSession
from prune_kit.exporting.program import export_program
from prune_kit.latency.probes import wall_seconds
from prune_kit.latency.variants import Variants
from prune_kit.model.copying import device_of
from prune_kit.options import check_number

Clock = Callable[[], float]  # each call times the model afresh

CALLS, LONG_SECONDS = 3, 0.005
FEWEST_ROUNDS, MOST_ROUNDS = 3, 80
PRECISION, ROUGH_PRECISION = 0.005, 0.04
PATIENCE_SECONDS = 15.0


class Comparison(NamedTuple):
    speedup: float
    dense_seconds: float


def compare(dense: Clock, narrow: Clock, precise: Callable[[float], bool]) -> Comparison:
    """The two take turns, since a machine's speed drifts. A speed-up that must be `precise` gets more rounds."""
    start, rounds = time.monotonic(), []
    while True:
        rounds.append((dense(), narrow()))
        ratios = np.array([wide / slim for wide, slim in rounds])
        speedup = float(np.median(ratios))
        error = np.std(np.clip(ratios / speedup, 0.8, 1.25)) / np.sqrt(len(rounds))
        settled = len(rounds) >= 2 * FEWEST_ROUNDS and error <= PRECISION
        tired = len(rounds) >= MOST_ROUNDS or time.monotonic() - start > PATIENCE_SECONDS
        will_do = error <= ROUGH_PRECISION and not precise(speedup)  # a burst of other work can spoil two of three
        if len(rounds) >= FEWEST_ROUNDS and (settled or tired or will_do or np.ptp(ratios) == 0):
            return Comparison(speedup, median(wide for wide, _ in rounds))


def clock(runtime: str | Callable[..., float], variants: Variants, model: nn.Module) -> Clock:
    module = variants.deployed(model)
    if callable(runtime):
        return partial(_ask, runtime, variants, module)
    args, kwargs = variants.example.inputs_for(model)
    prepare = {"eager": _eager, "cuda_graph": _captured, "compile": _compiled, "onnxruntime": _onnxruntime}[runtime]
    call = prepare(module, args, kwargs)
    call()

    def seconds() -> float:
        first = wall_seconds(call, variants.device)
        # The other model has had the caches, which only a short call notices.
        return first if first > LONG_SECONDS else median(wall_seconds(call, variants.device) for _ in range(CALLS))

    return seconds


def _ask(runtime: Callable[..., float], variants: Variants, module: nn.Module) -> float:
    args, kwargs = variants.example.inputs_for(variants.dense)
    seconds = runtime(module, *args, **kwargs)
    check_number("What runtime returns", seconds, lambda value: value > 0, "the seconds of one forward, above 0")
    return float(seconds)


def _eager(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
    return partial(module, *args, **kwargs)


def _captured(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
    if (device := device_of(module)).type != "cuda":
        raise ValueError(f"runtime='cuda_graph' needs a model on a CUDA device, and this one is on {device}.")
    forward, graph, mode = _eager(module, args, kwargs), torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    forward()
    # A capture that fails can leave the device's random generator unusable, so look for the usual cause first.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            forward()
        except RuntimeError as error:
            raise ValueError(f"runtime='cuda_graph' needs a forward that never waits for the GPU: {error}") from error
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = forward()

    def replay(_: object = forward) -> object:  # the graph reads the forward's tensors, so they must stay alive
        graph.replay()
        return output

    return replay


def _compiled(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
    def forward() -> object:
        return module(*args, **kwargs)

    # Dynamo counts recompiles by code object, and turns to eager at its limit. A new one for each model spends none
    # of the count of the user's forward. Frames after a graph break are shared all the same, hence the wider limit.
    own = FunctionType(forward.__code__.replace(), forward.__globals__, closure=forward.__closure__)
    compiled = torch.compile(own, dynamic=False)
    with many_recompiles():
        compiled()
    return compiled


def _onnxruntime(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
    with tempfile.TemporaryDirectory() as folder, torch.autocast("cpu", enabled=False):
        try:
            session = OnnxSession(export_program(module, args, kwargs), Path(folder, "model.onnx"))
        except ValueError as error:
            raise ValueError(f"runtime='onnxruntime' needs a model that exports to ONNX. {error}") from error
    return partial(session.run, args, kwargs)
