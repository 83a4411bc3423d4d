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
from benchmarks.catalogue import Row, wall_times
from benchmarks.encoders import encoder
from benchmarks.peer import peer_at_macs
from prune_kit.costs import count_macs

NEEDS_GPU = False
TARGETS = (1.5, 2.0)
ON_GPU = (("resnet50", "mobilenet_v2", "efficientnet_b0"), "cuda", 256, torch.bfloat16)
ON_CPU = (("resnet50",), "cpu", 8, torch.float32)


def problem(name: str, device: str, batch: int, dtype: torch.dtype) -> Iterator[Row]:
    """The first target plans from an empty cache, and the second from what the first left."""
    model, images = encoder(name, device, batch, dtype)
    for target in TARGETS:
        start = time.perf_counter()
        try:
            ours = prune_kit.prune(model, images, speedup=target)
        except ValueError as error:  # out of reach, which the host's speed decides
            yield {"problem": f"{name}, {device}, batch {batch}", "asked": target, "refused": str(error)}
            continue
        seconds = time.perf_counter() - start
        fewer_macs = count_macs(model, images[:1]) / count_macs(ours, images[:1])
        theirs = peer_at_macs(model, images[:1], fewer_macs, round_to=8)
        with torch.no_grad():
            models = {"dense": model, "ours": ours, "peer": theirs}
            samples = wall_times({key: partial(each, images) for key, each in models.items()}, rounds=16, calls=2)
        dense, small, other = (float(np.median(times)) for times in samples.values())
        low, high = np.percentile(samples["ours"], [10, 90]).tolist()
        yield {
            "problem": f"{name}, {device}, batch {batch}",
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
    names, *setting = ON_GPU if torch.cuda.is_available() else ON_CPU
    for name in names:
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PRUNE_KIT_CACHE=folder):
            yield from problem(name, *setting)
