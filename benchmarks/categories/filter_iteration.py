"""Filter iteration: which way should threads walk a filter to sum each channel's R×S values?"""

import csv
import shutil
import struct
import subprocess
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.catalogue import Row, compare, device_times
from benchmarks.weights import LAYOUTS, plain_sums, random_weights, sums_cost
from prune_kit.ops import filter_l1
from prune_kit.ops.launch import Kernel, Launch

NEEDS_GPU = True
THREADS = 128
PAIRS_PER_BLOCK = {"thread_per_pair": 128, "vector_per_thread": 512, "warp_per_pair": 4, "shared_tiles": 512}
# ResNet-50's filters, each with the width of its output.
FILTERS = {(64, 64, 3, 3): 56, (256, 256, 3, 3): 14, (512, 512, 3, 3): 7, (2048, 512, 1, 1): 7}
# No real filter is large enough to hide a launch, so one problem stacks 16 of the largest.
STACKED = (16 * 512, 512, 3, 3)
PROFILED = (512, 512, 3, 3)
SECTORS_PER_REQUEST = "l1tex__average_t_sectors_per_request_pipe_lsu_mem_global_op_ld.ratio"
SECTORS = "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum"


def plan(name: str, shape: tuple[int, ...], layout: str, one_block: bool = False) -> Launch:
    k, c, r, s = shape
    defines = (f"KRSC {int(layout == 'KRSC')}", f"TAPS {r * s}")
    kernel = Kernel(Path(__file__).with_suffix(".cu"), name, THREADS, defines)
    return Launch(kernel, 1 if one_block else k * c // PAIRS_PER_BLOCK[name], struct.pack("II", k * c, c))


def walk(launch: Launch, weight: Tensor) -> Tensor:
    sums = weight.new_empty(weight.shape[0] * weight.shape[1])
    launch(weight.get_device(), weight.data_ptr(), sums.data_ptr())
    return sums


def timings(shape: tuple[int, ...], layout: str, one_block: bool) -> list[Row]:
    weights = random_weights([shape], layout)
    strategies = {name: partial(walk, plan(name, shape, layout, one_block), *weights) for name in PAIRS_PER_BLOCK}
    for strategy in strategies.values():
        torch.testing.assert_close(strategy().neg_(), -plain_sums(weights))  # negated: the next may get this memory
    if not one_block:
        strategies["filter_l1"] = partial(filter_l1, weights)
    problem = f"{'×'.join(map(str, shape))} {layout}, {'one block' if one_block else 'full grid'}"
    return compare(problem, device_times(strategies, repeats=3 if one_block else 50), cost=sums_cost(weights))


def convolution(shape: tuple[int, ...], width: int) -> list[Row]:
    """The kernel that the sums could be fused into, at batch 32."""
    (weight,) = random_weights([shape], "KRSC", torch.bfloat16)
    x = torch.randn(32, shape[1], width, width, device="cuda").to(torch.bfloat16, memory_format=torch.channels_last)
    strategies = {"conv2d": partial(torch.conv2d, x, weight, padding=shape[2] // 2)}
    return compare(f"{'×'.join(map(str, shape))} on 32×{width}×{width}, bfloat16", device_times(strategies))


def sector_counts() -> Iterator[Row]:
    """Run this module under Nsight Compute, which counts the 32-byte sectors that each warp-wide load touches."""
    command = ["ncu", "--clock-control=none", "--csv", f"--metrics={SECTORS_PER_REQUEST},{SECTORS}"]
    command += [f"--kernel-name=regex:{'|'.join(PAIRS_PER_BLOCK)}", sys.executable, "-m", __name__]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        warnings.warn(f"ncu failed, so there are no sector counts: {result.stdout}{result.stderr}", stacklevel=1)
        return
    records = csv.DictReader(line for line in result.stdout.splitlines() if line.startswith('"'))
    values = {(int(r["ID"]), r["Metric Name"]): float(r["Metric Value"].replace(",", "")) for r in records}
    needed = 4 * torch.Size(PROFILED).numel() / 32
    for i, (layout, name) in enumerate((layout, name) for layout in LAYOUTS for name in PAIRS_PER_BLOCK):
        yield {
            "problem": f"{'×'.join(map(str, PROFILED))} {layout}",
            "strategy": name,
            "sectors_per_request": values[i, SECTORS_PER_REQUEST],
            "sectors_over_needed": values[i, SECTORS] / needed,
        }


def run() -> Iterator[Row]:
    for one_block, shapes in ((False, [*FILTERS, STACKED]), (True, list(FILTERS))):
        for shape in shapes:
            for layout in LAYOUTS:
                yield from timings(shape, layout, one_block)
    for shape, width in FILTERS.items():
        yield from convolution(shape, width)
    if shutil.which("ncu"):
        yield from sector_counts()


if __name__ == "__main__":
    for layout in LAYOUTS:
        for name in PAIRS_PER_BLOCK:
            walk(plan(name, PROFILED, layout), *random_weights([PROFILED], layout))
    torch.cuda.synchronize()
