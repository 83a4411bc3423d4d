"""apply_masks_: store zeros in many tensors wherever their keep-masks are False."""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.library.custom_op("prune_kit::apply_masks_", mutates_args=["tensors"])
def _op(tensors: list[Tensor], masks: list[Tensor]) -> None:
    for tensor, mask in zip(tensors, masks, strict=True):
        tensor.masked_fill_(~mask, 0)


def apply_masks_(tensors: Sequence[Tensor], masks: Sequence[Tensor]) -> None:
    """Store 0 in each tensor where its mask is False."""
    if tensors:
        _op(list(tensors), list(masks))


class MaskApplier:
    """`apply_masks_` for the same tensors again and again."""

    def __init__(self, tensors: Sequence[Tensor], masks: Sequence[Tensor]) -> None:
        self._tensors, self._masks = list(tensors), list(masks)

    def __call__(self) -> None:
        apply_masks_(self._tensors, self._masks)
