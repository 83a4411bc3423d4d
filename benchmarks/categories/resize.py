"""The resize inside a model with a smaller image, against F.interpolate."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F

from benchmarks.catalogue import Cost, Row, compare, device_times
from prune_kit.ops.resizing import resize

NEEDS_GPU = True
OURS = "resize"
# A classifier's images are shrunk, and a segmenter's logits enlarged.
PROBLEMS = {"shrinking": ((256, 3, 224, 224), (160, 160)), "enlarging": ((32, 11, 88, 120), (352, 480))}


def run() -> Iterator[Row]:
    for (name, (shape, size)), dtype in product(PROBLEMS.items(), (torch.bfloat16, torch.float32)):
        for layout, memory_format in (("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last)):
            x = torch.randn(shape, device="cuda").to(dtype, memory_format=memory_format)
            theirs = partial(F.interpolate, x, size, mode="bilinear")
            torch.testing.assert_close(resize(x, size), expected := theirs(), atol=1e-3, rtol=0.02)
            times = device_times({OURS: partial(resize, x, size), "F.interpolate": theirs}, repeats=20)
            problem = f"{name} {layout} {str(dtype).removeprefix('torch.')}"
            yield from compare(problem, times, cost=Cost(x.nbytes, expected.nbytes), ours=OURS)
