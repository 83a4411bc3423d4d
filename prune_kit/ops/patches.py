"""im2col: a convolution's input patches as a matrix."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

Pair = int | Sequence[int]


def im2col(
    input: Tensor, kernel_size: Pair, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1, groups: int = 1
) -> Tensor:
    """The patches of [N, C, H, W] as [N, C×R×S, L], equal to `F.unfold`."""
    return F.unfold(input, kernel_size, dilation, padding, stride)  # type: ignore[arg-type]
