"""The convolution weights of real models, and the cost of summing them."""

import functools
from collections.abc import Sequence

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.catalogue import Cost

LAYOUTS = {"KCRS": torch.contiguous_format, "KRSC": torch.channels_last}


@functools.cache
def conv_shapes(model: str) -> list[torch.Size]:
    with torch.device("meta"):
        return [m.weight.shape for m in torchvision.models.get_model(model).modules() if isinstance(m, nn.Conv2d)]


def random_weights(
    shapes: Sequence[Sequence[int]], layout: str = "KCRS", dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    return [torch.randn(shape, device="cuda").to(dtype, memory_format=LAYOUTS[layout]) for shape in shapes]


def plain_sums(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat([weight.float().abs().sum((2, 3)).flatten() for weight in weights])


def sums_cost(weights: Sequence[Tensor]) -> Cost:
    pairs = sum(weight.shape[0] * weight.shape[1] for weight in weights)
    return Cost(sum(weight.nbytes for weight in weights), 4 * pairs, sum(weight.numel() for weight in weights))
