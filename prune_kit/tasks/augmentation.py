"""Random views of images, so that a short training on few of them does not learn them by heart."""

from __future__ import annotations

from enum import Enum, auto

import torch
import torch.nn.functional as F
from torch import Tensor

from prune_kit.model.example import Example
from prune_kit.model.nested import is_images, tensors_in
from prune_kit.model.samples import is_image_list, mapped

SMALLEST_AREA, WIDEST_RATIO = 0.25, 4 / 3
WHOLE = 1 / 3  # of the images are only flipped. A crop is blurred, and the model will meet sharp images.
MOST_COLOURS = 4  # more channels than this are features, not a picture


class Augmentation(Enum):
    """From the mildest to the strongest."""

    FLIPS = auto()
    CROPS = auto()
    MIXED_CROPS = auto()


def _is_picture(values: Tensor) -> bool:
    return is_images(values) and values.shape[1] <= MOST_COLOURS


def has_pictures(call: Example) -> bool:
    inputs = (*call.args, *call.kwargs.values())
    return any(map(_is_picture, tensors_in(inputs))) or any(map(is_image_list, inputs))


def augmented(call: Example, kind: Augmentation, generator: torch.Generator) -> Example:
    """All batches of images in the call get the same views, and so do their masks, since they must stay aligned."""
    seed = int(torch.randint(2**31, (), generator=generator))
    in_lists = {id(one) for value in (*call.args, *call.kwargs.values()) if is_image_list(value) for one in value}
    sizes = {(len(one), *one.shape[2:]) for one in tensors_in((call.args, call.kwargs)) if _is_picture(one)}

    def view(values: Tensor) -> Tensor:
        if id(values) in in_lists and _is_picture(values[None]):
            return _views(values[None], kind, generator)[0]
        if values.shape in sizes and id(values) not in in_lists:  # a value for each pixel
            moved = _views(values[:, None], kind, torch.Generator().manual_seed(seed), is_mask=True)
            return moved[:, 0].to(values.dtype)
        return _views(values, kind, torch.Generator().manual_seed(seed)) if _is_picture(values) else values

    return mapped(call, view)


def _views(images: Tensor, kind: Augmentation, generator: torch.Generator, *, is_mask: bool = False) -> Tensor:
    area, ratio, across, down, flip, blend, whole = torch.rand(7, len(images), generator=generator)

    def for_each(numbers: Tensor) -> Tensor:
        return numbers.view(-1, 1, 1, 1).to(images.device, non_blocking=True)

    if kind is Augmentation.FLIPS:
        return torch.where(for_each(flip < 0.5), images.flip(-1), images)
    side, stretch = (SMALLEST_AREA + area * (1 - SMALLEST_AREA)).sqrt(), WIDEST_RATIO ** (ratio - 0.5)
    side, stretch, blend = (one.where(whole > WHOLE, plain) for one, plain in ((side, 1), (stretch, 1), (blend, 0)))
    width, height = (side * stretch).clamp_max(1), (side / stretch).clamp_max(1)

    def along(pixels: int, extent: Tensor, place: Tensor) -> Tensor:
        centres = (2 * torch.arange(pixels, device=images.device) + 1) / pixels - 1
        return centres[:, None] * for_each(extent) + for_each((1 - extent.abs()) * (2 * place - 1))

    # F.affine_grid would take a matrix product for each pixel.
    x, y = along(images.shape[3], width * (flip - 0.5).sign(), across), along(images.shape[2], height, down)
    grid = torch.cat(torch.broadcast_tensors(x, y.transpose(1, 2)), 3)
    crops = F.grid_sample(images.float(), grid, "nearest" if is_mask else "bilinear", "border", align_corners=False)
    if kind is Augmentation.CROPS or is_mask:
        return crops
    # Half of the crops are blended with another, by up to a half.
    partners = torch.randperm(len(images), generator=generator).to(images.device, non_blocking=True)
    return crops.lerp(crops[partners], for_each((blend - 0.5).clamp_min(0)))
