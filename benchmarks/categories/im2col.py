"""The kernel's tilings against F.unfold."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.catalogue import Cost, Row, compare, device_times
from prune_kit.ops import im2col
from prune_kit.ops.patches import SHIPPED, run_kernel

NEEDS_GPU = True
OURS = "im2col"
# Input shape, kernel size, stride, padding, dtype.
PROBLEMS = [
    ((128, 64, 56, 56), 3, 1, 1, torch.float32),
    ((128, 64, 56, 56), 3, 1, 1, torch.bfloat16),
    ((128, 256, 14, 14), 3, 1, 1, torch.float32),
    ((128, 512, 7, 7), 3, 1, 1, torch.float32),
    ((64, 3, 224, 224), 7, 2, 3, torch.float32),
]
TILINGS = {
    "no shared memory": SHIPPED._replace(staged=False),
    **{f"{n}-byte stores": SHIPPED._replace(store_bytes=n) for n in (4, 8, 16) if n != SHIPPED.store_bytes},
    **{f"{n} bytes of channels": SHIPPED._replace(channel_bytes=n) for n in (8, 16, 32) if n != SHIPPED.channel_bytes},
    **{f"{n} threads": SHIPPED._replace(threads=n) for n in (128, 256, 512) if n != SHIPPED.threads},
}


def run() -> Iterator[Row]:
    for shape, size, stride, padding, dtype in PROBLEMS:
        for layout, memory_format in (("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last)):
            x = torch.randn(shape, device="cuda").to(dtype, memory_format=memory_format)
            options = ((size, size), (stride, stride), (padding, padding))
            strategies = {
                OURS: partial(im2col, x, *options),
                "F.unfold": partial(F.unfold, x, size, padding=padding, stride=stride),
                **{name: partial(run_kernel, x, *options, tiling=tiling) for name, tiling in TILINGS.items()},
            }
            expected = strategies["F.unfold"]()
            for name, strategy in strategies.items():
                assert torch.equal(strategy(), expected), name
            problem = f"{size}×{size} on {'×'.join(map(str, shape))} {layout} {str(dtype).removeprefix('torch.')}"
            yield from compare(
                problem, device_times(strategies, repeats=20), cost=Cost(x.nbytes, expected.nbytes), ours=OURS
            )
