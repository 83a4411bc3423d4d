"""Fused ops: a CUDA kernel on NVIDIA GPUs, and a PyTorch reference everywhere else."""

from prune_kit.ops.filter_sums import FilterSums, filter_l1
from prune_kit.ops.masking import MaskApplier, apply_masks_
from prune_kit.ops.patches import im2col
from prune_kit.ops.row_column_sums import row_column_sums

__all__ = ["FilterSums", "MaskApplier", "apply_masks_", "filter_l1", "im2col", "row_column_sums"]
