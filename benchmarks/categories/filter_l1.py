"""Per-(K,C) L1 sums over every Conv2d of a model: the fused op against loops over the layers."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.catalogue import Row, compare, device_times, peak_bytes, wall_times
from benchmarks.weights import LAYOUTS, conv_shapes, plain_sums, random_weights, sums_cost
from prune_kit.ops import filter_l1

NEEDS_GPU = True
OURS = "filter_l1"


def abs_sum_loop(weights: list[Tensor]) -> list[Tensor]:
    return [weight.abs().sum((2, 3)) for weight in weights]


def vector_norm_loop(weights: list[Tensor]) -> list[Tensor]:
    return [torch.linalg.vector_norm(weight, 1, (2, 3)) for weight in weights]


def one_call(weights: list[Tensor]) -> Row:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        output = filter_l1(weights).flat
        torch.cuda.synchronize()
    launches = sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())
    return {"launches": launches, "bytes_beyond_output": peak_bytes(partial(filter_l1, weights)) - output.nbytes}


def run() -> Iterator[Row]:
    host_rows = []
    compiled_loop = torch.compile(abs_sum_loop, dynamic=False)
    for model in ("resnet50", "resnet152", "resnet18", "efficientnet_b0"):
        for dtype in (torch.float32, torch.bfloat16):
            for layout in LAYOUTS:
                problem = f"{model} {layout} {str(dtype).removeprefix('torch.')}"
                weights = random_weights(conv_shapes(model), layout, dtype)
                torch.testing.assert_close(filter_l1(weights).flat, plain_sums(weights))
                functions = {OURS: filter_l1}
                if dtype == torch.float32:
                    functions |= {"abs().sum() loop": abs_sum_loop, "vector_norm loop": vector_norm_loop}
                headline = (model, dtype) == ("resnet50", torch.float32)
                if headline:
                    functions["Inductor"] = compiled_loop
                strategies = {name: partial(function, weights) for name, function in functions.items()}
                yield from compare(problem, device_times(strategies), cost=sums_cost(weights), ours=OURS)
                if headline:
                    host_rows += compare(f"{problem}, wall time", wall_times(strategies, rounds=20), ours=OURS)
    yield from host_rows
    one = torch.zeros(1, device="cuda")
    yield from compare("the method's overhead", device_times({"a kernel that writes 4 bytes": partial(one.fill_, 1)}))
    # Last, since the profiler slows later launches.
    yield {"problem": "resnet50 KCRS float32"} | one_call(random_weights(conv_shapes("resnet50")))
