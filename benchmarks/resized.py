"""The simplest thing that a user could do instead of pruning."""

import copy

from torch import Tensor, nn

from prune_kit.ops.resizing import resize


class Resized(nn.Module):
    """The dense model on smaller images, with timm's resampling of any position embedding and our faster resize."""

    def __init__(self, model: nn.Module, size: int | tuple[int, int]) -> None:
        super().__init__()
        self.model, self.size = copy.deepcopy(model), (size, size) if isinstance(size, int) else size
        if hasattr(model, "set_input_size"):
            self.model.set_input_size(size)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(resize(images, self.size))


class ResizedSegmenter(Resized):
    """Its logits are enlarged again, so that it answers in the caller's pixels."""

    def forward(self, images: Tensor) -> Tensor:
        return resize(super().forward(images), images.shape[-2:])
