"""What all the image data modules share."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DistributedSampler


class ImageData(LightningDataModule):
    """Batches of (images, labels). The command builds the classifier from `num_classes` and `image_shape`."""

    num_classes: int
    image_shape: tuple[int, int, int]

    def __init__(self, batch_size: int, image_size: int, val_fraction: float) -> None:
        super().__init__()
        if batch_size < 1 or image_size < 1:
            raise ValueError(f"batch_size and image_size must be at least 1, got {batch_size} and {image_size}.")
        if not 0 < val_fraction < 1:
            raise ValueError(f"val_fraction must be between 0 and 1, got {val_fraction}.")
        self.batch_size, self.image_size, self.val_fraction = batch_size, image_size, val_fraction

    def _train_options(self, dataset: Any) -> dict[str, Any]:
        """Loader options whose order depends only on the seed and the epoch, so that a resumed run sees the same."""
        ranks, rank = (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)
        sampler: DistributedSampler = DistributedSampler(
            dataset, ranks, rank, seed=int(os.environ.get("PL_GLOBAL_SEED", 0))
        )
        # A ragged last batch would cost a recompile, and BatchNorm refuses a batch of one.
        return {"batch_size": self.batch_size, "sampler": sampler, "drop_last": len(sampler) > self.batch_size}


def split(count: int, fraction: float) -> tuple[list[int], list[int]]:
    """Indices to keep and to hold out: the same in every run, whatever its seed."""
    if count < 2:
        raise ValueError(f"Holding out validation data takes at least 2 images, found {count}.")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
    held = min(max(1, round(count * fraction)), count - 1)
    return order[held:], order[:held]


def existing_folder(root: str, hint: str = "") -> Path:
    folder = Path(root).expanduser()
    if not folder.is_dir():
        raise FileNotFoundError(f"The data folder {folder.absolute()} does not exist. {hint}".strip())
    return folder
