"""EfficientNet-B0's depthwise weights: the tilings of filter_l1, weighted by how often each shape occurs."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.catalogue import Row, Samples, compare, device_times
from benchmarks.weights import conv_shapes, plain_sums, random_weights, sums_cost
from prune_kit.ops.filter_plan import SHIPPED, Tiling
from prune_kit.ops.filter_sums import run_kernel

NEEDS_GPU = True
TILINGS = [SHIPPED._replace(threads=t, depthwise_pairs=p) for t in (128, 256, 512) for p in (0, 32, 64, 128, 256)]


def label(tiling: Tiling) -> str:
    walk = f"{tiling.depthwise_pairs} pairs staged" if tiling.depthwise_pairs else "a thread per pair"
    return f"{tiling.threads} threads, {walk}{' (shipped)' if tiling == SHIPPED else ''}"


def sweep(weights: list[Tensor]) -> Samples:
    strategies = {label(tiling): partial(run_kernel, weights, tiling=tiling) for tiling in TILINGS}
    for strategy in strategies.values():
        torch.testing.assert_close(strategy(), plain_sums(weights))
    return device_times(strategies)


def run() -> Iterator[Row]:
    shapes = conv_shapes("efficientnet_b0")
    counts = Counter(shape for shape in shapes if shape[1] == 1)
    alone = {shape: sweep(random_weights([shape])) for shape in counts}
    weighted = {
        name: np.average([alone[shape][name] for shape in counts], axis=0, weights=list(counts.values())).tolist()
        for name in map(label, TILINGS)
    }
    yield from compare(f"weighted mean of {len(counts)} shapes, each alone", weighted, ours=label(SHIPPED))
    for problem, chosen in (("all depthwise weights", list(counts.elements())), ("the whole encoder", shapes)):
        weights = random_weights(chosen)
        yield from compare(problem, sweep(weights), cost=sums_cost(weights), ours=label(SHIPPED))
    for shape, samples in alone.items():
        medians = {name: float(np.median(times)) for name, times in samples.items()}
        best = min(medians, key=medians.__getitem__)
        row = {"shape": "×".join(map(str, shape)), "count": counts[shape], "shipped_us": medians[label(SHIPPED)]}
        yield row | {"best_us": medians[best], "best": best}
