"""Timing edited copies of one model against the dense one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import nn

from prune_kit.compat.extras import require
from prune_kit.graph.groups import Graph
from prune_kit.latency.model import LatencyModel
from prune_kit.latency.probes import time_ops
from prune_kit.latency.runtimes import Clock, clock, compare
from prune_kit.latency.variants import Variants
from prune_kit.latency.workload import Workload
from prune_kit.model.copying import device_of
from prune_kit.model.example import Example
from prune_kit.model.modes import sandbox

OP_BY_OP = ("eager", "cuda_graph")  # runtimes that fuse nothing


class Timer:
    """All searches on one model can share it."""

    def __init__(
        self, model: nn.Module, example: Example, graph: Graph | None, runtime: str | Callable[..., float]
    ) -> None:
        if runtime == "onnxruntime":
            require("onnx", "runtime='onnxruntime'")
        self.runtime, self._graph, self._device = runtime, graph, device_of(model)
        self.dense_seconds = math.nan
        self._per_op: LatencyModel | None = None
        with self.running():
            self.variants = Variants(model, example, graph, on_cpu=runtime == "onnxruntime")
            self._dense = self.clock(self.variants.dense)

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            torch.inference_mode(False),  # its tensors don't say when an op has written to them
            sandbox(self._device),
            torch.compiler.set_stance("force_eager" if self.runtime in OP_BY_OP else "default"),
        ):
            yield

    def clock(self, model: nn.Module) -> Clock:
        return clock(self.runtime, self.variants, model)

    def speedup(self, narrow: Clock, precise: Callable[[float], bool]) -> float:
        speedup, self.dense_seconds = compare(self._dense, narrow, precise)
        return speedup

    @cached_property
    def workload(self) -> Workload:
        assert self._graph is not None
        return Workload(self.variants.dense, self.variants.example, self._graph)

    def per_op(self, probes: list[np.ndarray]) -> LatencyModel:
        if self._per_op is None:
            eager = time_ops(self.variants, self.workload, probes)
            self._per_op = eager if self.runtime in OP_BY_OP else eager.fused()
        return self._per_op
