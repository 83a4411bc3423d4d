"""Where the time goes between a conv's input and its Gram matrix, on ResNet-50's 3×3 layers in float32."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.catalogue import Row, compare, device_times
from prune_kit.calibration.gram import Gram, with_ones
from prune_kit.calibration.layer_calls import LayerCall
from prune_kit.model.modes import full_precision

NEEDS_GPU = True
OURS = "Gram, by strips"
SHAPES = [(64, 64, 56, 56), (64, 128, 28, 28), (64, 256, 14, 14), (64, 512, 7, 7)]


def patches(call: LayerCall) -> list[Tensor]:
    return list(map(with_ones, call.patches()))


def by_strips(chunks: list[Tensor]) -> Tensor:
    gram = Gram()
    for chunk in chunks:
        gram.add(chunk)
    return gram.inputs


def whole(chunks: list[Tensor]) -> Tensor:
    total = chunks[0] @ chunks[0].mT
    for chunk in chunks[1:]:
        total.baddbmm_(chunk, chunk.mT)
    return total


def run() -> Iterator[Row]:
    for shape in SHAPES:
        x, weight = torch.randn(shape, device="cuda"), torch.randn(shape[1], shape[1], 3, 3, device="cuda")
        call = LayerCall.of("weight", F.conv2d, (x, weight), {"padding": 1}, F.conv2d(x, weight, padding=1))
        chunks = patches(call)
        strategies = {
            "im2col and its copies": partial(patches, call),
            OURS: partial(by_strips, chunks),
            "Gram, whole": partial(whole, chunks),
        }
        with full_precision(x.device):
            expected = whole(chunks)
            assert (by_strips(chunks) - expected).norm() <= 1e-5 * expected.norm()
            times = device_times(strategies, repeats=10)
        yield from compare("×".join(map(str, shape)), times, ours=OURS)
