"""EfficientNet-B0's depthwise convs: the latency model's predictions beside a separate timing."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch import nn

from benchmarks.catalogue import Row, device_times
from benchmarks.encoders import encoder
from prune_kit.latency.model import LatencyModel
from prune_kit.latency.probes import time_ops
from prune_kit.latency.variants import Variants
from prune_kit.latency.workload import Workload
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.planning.channel_analysis import analyse
from prune_kit.planning.speedup import probe_widths
from prune_kit.planning.widths import WidthSteps

NEEDS_GPU = True
BATCH = 256


def shapes(problem: str, model: nn.Module, latency: LatencyModel, kept: np.ndarray) -> Iterator[Row]:
    widths, predictions, strategies = latency.workload.widths(kept), defaultdict(list), {}
    for op, seconds in zip(latency.workload.ops, latency.each_op(kept)):
        if op.kind == "depthwise":
            conv, size = model.get_submodule(op.module), op.shapes(widths)[0]
            shape = f"{'×'.join(map(str, size[1:]))}, {conv.kernel_size[0]}×{conv.kernel_size[1]}/{conv.stride[0]}"
            predictions[shape].append(1e6 * seconds)
            source = torch.randn(size, device=conv.weight.device, dtype=conv.weight.dtype)
            strategies[shape] = partial(conv, source.contiguous(memory_format=torch.channels_last))
    for shape, samples in device_times(strategies, repeats=20).items():
        predicted, measured = float(np.mean(predictions[shape])), float(np.median(samples))
        row = {"problem": problem, "shape": shape, "count": len(predictions[shape]), "predicted_us": predicted}
        yield row | {"measured_us": measured, "error": predicted / measured - 1}


def run() -> Iterator[Row]:
    model, images = encoder("efficientnet_b0", "cuda", BATCH, torch.bfloat16)
    example = Example.of(images)
    graph = analyse(model, Example.of(images[:2]), ()).graph
    steps, variants = WidthSteps(graph, 8, 1, {}), Variants(scratch_copy(model), example, graph)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PRUNE_KIT_CACHE=folder):
        latency = time_ops(variants, Workload(variants.dense, example, graph), probe_widths(graph, steps))
    # Calibration has timed the dense widths. The other two shares lie between its probes.
    shares = {"dense": 0.0, "63% of each width": 0.37, "38% of each width": 0.62}
    totals = []
    for problem, progress in shares.items():
        kept = steps.part_way(np.zeros_like(graph.sizes), progress)
        rows = list(shapes(problem, variants.narrowed(kept), latency, kept))
        yield from rows
        counts, predicted, measured = np.array([[r["count"], r["predicted_us"], r["measured_us"]] for r in rows]).T
        total = {"predicted_us": float(counts @ predicted), "measured_us": float(counts @ measured)}
        error = float(counts @ np.abs(predicted - measured) / (counts @ measured))
        totals.append({"problem": f"{problem}, weighted by count"} | total | {"absolute_error": error})
    yield from totals
