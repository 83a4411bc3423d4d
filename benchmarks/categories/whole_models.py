"""Whole models: the speed-up asked for against a separate timing, and Torch-Pruning at the same MACs."""

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
import torch

import prune_kit
from benchmarks.catalogue import Row, device_times, wall_times
from benchmarks.encoders import encoder
from benchmarks.peer import peer_at_macs
from prune_kit.graph.tracer import count_macs

NEEDS_GPU = False
TARGETS = (1.5, 2.0)
# A slow host can't launch the light models' ops as fast as the GPU runs them, so those are also timed as graphs.
LIGHT = [(name, runtime) for name in ("mobilenet_v2", "efficientnet_b0") for runtime in ("eager", "cuda_graph")]
ON_GPU = ([("resnet50", "eager"), *LIGHT], "cuda", 256, torch.bfloat16)
ON_CPU = ([("resnet50", "eager")], "cpu", 8, torch.float32)
CLOCKS = {"eager": partial(wall_times, rounds=16, calls=2), "cuda_graph": partial(device_times, repeats=20)}


def problem(name: str, runtime: str, device: str, batch: int, dtype: torch.dtype) -> Iterator[Row]:
    """The first target plans from an empty cache, and the second from what the first left."""
    model, images = encoder(name, device, batch, dtype)
    label = f"{name}, {runtime}, {device}, batch {batch}"
    for target in TARGETS:
        start = time.perf_counter()
        try:
            ours = prune_kit.prune(model, images, speedup=target, runtime=runtime)
        except ValueError as error:  # out of reach, which the host's speed decides
            yield {"problem": label, "asked": target, "refused": str(error)}
            continue
        seconds = time.perf_counter() - start
        fewer_macs = count_macs(model, images[:1]) / count_macs(ours, images[:1])
        theirs = peer_at_macs(model, images[:1], fewer_macs, round_to=8)
        with torch.no_grad():
            models = {"dense": model, "ours": ours, "peer": theirs}
            samples = CLOCKS[runtime]({key: partial(each, images) for key, each in models.items()})
        dense, small, other = (float(np.median(times)) for times in samples.values())
        low, high = np.percentile(samples["ours"], [10, 90]).tolist()
        yield {
            "problem": label,
            "asked": target,
            "delivered": dense / small,
            "over_asked": dense / small / target,
            "fewer_macs": fewer_macs,
            "peer_speedup": dense / other,
            "peer_fewer_macs": count_macs(model, images[:1]) / count_macs(theirs, images[:1]),
            "prune_s": seconds,
            "cache": "cold" if target == TARGETS[0] else "warm",
            "dense_us": dense,
            "p10_us": low,
            "median_us": small,
            "p90_us": high,
        }


def run() -> Iterator[Row]:
    subjects, *setting = ON_GPU if torch.cuda.is_available() else ON_CPU
    for name, runtime in subjects:
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PRUNE_KIT_CACHE=folder):
            yield from problem(name, runtime, *setting)
