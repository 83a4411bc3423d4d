"""Random views of images, so that a short training on few of them does not learn them by heart."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from prune_kit.model.nested import is_images

SMALLEST_AREA, WIDEST_RATIO = 0.25, 4 / 3
MOST_COLOURS = 4  # more channels than this are features, not a picture


def augmented(values: Tensor, generator: torch.Generator) -> Tensor:
    """Each image's own crop and flip, in one pass over the batch. Whatever is no batch of images stays as it is."""
    if not is_images(values) or values.shape[1] > MOST_COLOURS:
        return values
    area, ratio, across, down, flip = torch.rand(5, len(values), generator=generator)
    side, stretch = (SMALLEST_AREA + area * (1 - SMALLEST_AREA)).sqrt(), WIDEST_RATIO ** (ratio - 0.5)
    width, height, zero = (side * stretch).clamp_max(1), (side / stretch).clamp_max(1), torch.zeros_like(side)
    rows = [
        width * (flip - 0.5).sign(),
        zero,
        (1 - width) * (2 * across - 1),
        zero,
        height,
        (1 - height) * (2 * down - 1),
    ]
    views = torch.stack(rows, 1).view(-1, 2, 3).to(values.device, non_blocking=True)
    grid = F.affine_grid(views, list(values.shape), align_corners=False)
    return F.grid_sample(values.float(), grid, padding_mode="border", align_corners=False)
