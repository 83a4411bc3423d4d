"""The replay of a CUDA graph, which has no launches to wait for."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from prune_kit.model.copying import device_of
from prune_kit.runtimes.backend import Backend


class CudaGraph(Backend):
    title, is_steady = "a CUDA graph", True

    def build(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
        if (device := device_of(module)).type != "cuda":
            raise ValueError(f"runtime='cuda_graph' needs a model on a CUDA device, and this one is on {device}.")
        forward = partial(module, *args, **kwargs)
        graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        forward()
        # A capture that fails can leave the device's random generator unusable, so look for the usual cause first.
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            try:
                forward()
            except RuntimeError as error:
                raise ValueError(
                    f"runtime='cuda_graph' needs a forward that never waits for the GPU: {error}"
                ) from error
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        stream = torch.cuda.Stream(device)
        with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = forward()

        def replay(_: object = forward) -> object:  # the graph reads the forward's tensors, so they must stay alive
            graph.replay()
            return output

        return replay
