"""A training step as a CUDA graph, which spares the host the launch of each of its thousands of kernels."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.model.samples import are_alike, mapped, samples_in

WARM_UPS = 3  # the optimizer's state and cuDNN's plans must exist before a capture


class CapturedStep:
    """Runs `step` as it is until a capture is known to be safe, and then replays that for batches of the same shape.

    A step that waits for the GPU, to branch on a value or to pick rows, is never captured.
    """

    def __init__(self, step: Callable[[Example, int | None], None], device: torch.device) -> None:
        self._step, self._device, self._may_capture = step, device, device.type == "cuda"
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static: Example | None = None
        self._repeats = 0

    def __call__(self, call: Example, number: int | None) -> None:
        if not self._may_capture:
            return self._step(call, number)
        if self._static is None or not self._fits(call):
            if self._graph is None:
                self._static, self._repeats = mapped(call, Tensor.clone), 0
            return self._step(call, number)
        for target, source in zip(*(tensors_in((one.args, one.kwargs)) for one in (self._static, call))):
            target.copy_(source)
        self._repeats += 1
        with torch.cuda.device(self._device):
            if self._graph is None and self._repeats <= WARM_UPS:
                return self._warm_up(self._static)
            if self._graph is None:
                graph = torch.cuda.CUDAGraph()
                # A loader's thread may pin memory meanwhile.
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    self._step(self._static, None)
                self._graph = graph
            return self._graph.replay()

    def _fits(self, call: Example) -> bool:
        assert self._static is not None
        shapes = ([tensor.shape for tensor in tensors_in((one.args, one.kwargs))] for one in (self._static, call))
        return (
            samples_in(call) == samples_in(self._static)
            and next(shapes) == next(shapes)
            and are_alike(self._static, call)
        )

    def _warm_up(self, call: Example) -> None:
        stream = _side_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _noting_waits() as caught:
            self._step(call, None)
        torch.cuda.current_stream().wait_stream(stream)
        self._may_capture = not any("synchronizing CUDA operation" in str(one.message) for one in caught)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all recoveries, since each stream keeps the memory that it has used to itself."""
    return torch.cuda.Stream(device)


@contextmanager
def _noting_waits() -> Iterator[list[warnings.WarningMessage]]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode(mode)
