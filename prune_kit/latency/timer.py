"""Timing edited copies of one model against the dense one."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from torch import nn

from prune_kit.calibration.budget import EFFORTS
from prune_kit.graph.groups import Graph
from prune_kit.latency.model import LatencyModel
from prune_kit.latency.probes import time_ops
from prune_kit.latency.variants import Variants
from prune_kit.latency.workload import Workload
from prune_kit.model.example import Example
from prune_kit.runtimes.runtime import Runtime, RuntimeOption
from prune_kit.runtimes.timing import Clock, compare


class Timer:
    """Times cuts of one model against the dense model. Several searches can share it. Use it inside `running`."""

    def __init__(
        self, model: nn.Module, example: Example, graph: Graph | None, runtime: RuntimeOption, effort: str = "normal"
    ) -> None:
        self.backend, self._graph, self._effort = Runtime.of(runtime).backend(model), graph, EFFORTS[effort]
        self.running, self.dense_seconds = self.backend.running, math.nan
        self._per_op: LatencyModel | None = None
        with self.running():
            self.variants = Variants(self.backend.placed(model), self.backend.sized(example), graph)
            self._dense = self.clock(self.variants.dense)

    def clock(self, model: nn.Module) -> Clock:
        """A function that times a scratch copy on the runtime's device, such as one of `variants`."""
        return self.backend.clock(self.variants.deployed(model), *self.variants.example.inputs_for(model))

    def speedup(self, narrow: Clock, precise: Callable[[float], bool]) -> float:
        speedup, self.dense_seconds = compare(
            self._dense, narrow, (lambda _: False) if self.backend.is_rough else precise, self._effort
        )
        return speedup

    @cached_property
    def workload(self) -> Workload:
        assert self._graph is not None
        return Workload(self.variants.dense, self.variants.example, self._graph)

    def per_op(self, probes: list[np.ndarray]) -> LatencyModel:
        if self._per_op is None:
            eager = time_ops(self.variants, self.workload, probes)
            self._per_op = eager.fused() if self.backend.fuses else eager
        return self._per_op
