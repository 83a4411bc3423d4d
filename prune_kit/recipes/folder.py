"""Images on disk, in one folder per class."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import suggested_max_num_workers
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from prune_kit.recipes.data import ImageData, existing_folder, split
from prune_kit.recipes.hub import Transform
from prune_kit.recipes.images import images_under, open_image, warn_left_out
from prune_kit.recipes.layout import Layout, loose_images, subfolders
from prune_kit.recipes.networks import IMAGE_SHAPE, card_of
from prune_kit.recipes.order import spread

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet, which pretrained weights expect
_NO_LABEL = -1

_Samples = list[tuple[Path, int]]


class ImageFolder(ImageData):
    """Images in root/train/CLASS/, with optional root/val and root/test, or simply in root/CLASS/.

    Args:
        root: The data folder.
        batch_size: Images a batch.
        image_size: Side to crop the images to, or their height and width. By default that of the preprocessing, or 224.
        val_fraction: Fraction of the training images that is held out, where there is no val folder.
        num_workers: Processes that decode images. By default 4, or fewer to leave one core free.
        classes: The class names, by number, or [] for no labels. By default the model's, or the sorted folder names.
        preprocessing: The hub model or torchvision weights to prepare the images for, or none to only scale them from
            0 to 1. The command takes the model's, and otherwise it is ImageNet's.

    Raises:
        FileNotFoundError: If `root` is missing, or has no class folders and `classes` is not [].
        ValueError: If a size or `val_fraction` is out of range.

    Example:
        >>> from prune_kit.recipes import ImageFolder
        >>> ImageFolder(root="images", image_size=64).classes  # of images/blue/ and images/red/
        ['blue', 'red']
    """

    def __init__(
        self,
        *,
        root: str,
        batch_size: int = 64,
        image_size: int | tuple[int, int] | None = None,
        val_fraction: float = 0.1,
        num_workers: int | None = None,
        classes: tuple[str, ...] | None = None,  # jsonargparse takes quadratic time over a list
        preprocessing: str | None = None,
    ) -> None:
        self._card = card_of(preprocessing) if preprocessing else None
        channels, *own = self._card.image_shape if self._card else IMAGE_SHAPE
        height, width = (
            own if image_size is None else image_size if isinstance(image_size, Sequence) else (image_size, image_size)
        )
        super().__init__(batch_size, min(height, width), val_fraction)
        self.save_hyperparameters(logger=False)
        self.root = existing_folder(root)
        self._layout = Layout(self.root)
        self.train_folder = self._layout.splits["train"]
        if (classes is None or classes) and not self._layout.classes:
            raise FileNotFoundError(
                f"{self.train_folder} has no class folders. Put the images of each class in a folder of its own."
            )
        self.classes = self._layout.classes if classes is None else list(classes)
        self.num_classes, self.image_shape = len(self.classes), (channels, height, width)
        self.num_workers = min(4, suggested_max_num_workers(1)) if num_workers is None else num_workers

    def setup(self, stage: str) -> None:
        splits = self._layout.splits
        self._val: _Samples = []
        if not self.classes:
            self._train = self._samples(self._layout.unlabelled)
            return
        unused = [path for path in self._layout.unused if path.is_file() or images_under(path, [])]
        warn_left_out(unused, "outside the train, val and test folders")
        self._train = samples = self._samples(splits["train"])
        if "val" in splits:
            self._val = self._samples(splits["val"])
        else:
            self._train, self._val = ([samples[i] for i in part] for part in split(len(samples), self.val_fraction))
        if stage == "test":
            if "test" not in splits:
                raise FileNotFoundError(f"{self.root} has no test folder beside a train folder. Use validate instead.")
            self._test = self._samples(splits["test"])

    def _samples(self, folder: Path) -> _Samples:
        """Classes are numbered by `classes`, even where the folder lacks some."""
        parts = {folder: _NO_LABEL}
        if self.classes:
            if not (inside := subfolders(folder)):
                raise FileNotFoundError(f"{folder} has no class folders, so its images have no labels.")
            if unknown := [one.name for one in inside if one.name not in self.classes]:
                owner = "training folder" if self.classes == self._layout.classes else "model"
                raise ValueError(f"{folder} has classes that the {owner} lacks: {', '.join(unknown)}.")
            parts = {one: self.classes.index(one.name) for one in inside}
            warn_left_out(loose_images(folder), "in no class folder")
        samples: _Samples = []
        unread: list[Path] = []
        for part, label in parts.items():
            if not (paths := images_under(part, unread)):
                raise FileNotFoundError(f"{part} holds no image that Pillow can read.")
            samples += [(path, label) for path in paths]
        warn_left_out(unread, "not an image that Pillow can read")
        return samples

    def _dataset(self, samples: _Samples, augment: bool = False) -> Dataset:
        card, (channels, *size) = self._card, self.image_shape
        if augment:
            aspect = size[1] / size[0]
            crop = [v2.RandomResizedCrop(size, ratio=(aspect * 3 / 4, aspect * 4 / 3)), v2.RandomHorizontalFlip()]
        else:
            crop = [partial(_resize_to_cover, size), v2.CenterCrop(size)]
        steps = [v2.Grayscale()] if channels == 1 else []
        if card is None or card.normalise is None:
            normalise = v2.Normalize(_MEAN[:channels], _STD[:channels])
            steps += [*crop, v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalise]
        else:
            steps += [] if card.takes_tensors else [v2.ToPILImage()]
            has_own_crop = augment or self.image_shape != card.image_shape or card.prepare is None
            steps += [*crop, card.normalise] if has_own_crop else [card.prepare, partial(_to_size, size)]
        return _Images(samples, v2.Compose(steps))

    def train_dataloader(self) -> DataLoader:
        dataset = self._dataset(self._train, augment=True)
        return DataLoader(dataset, num_workers=self.num_workers, **self._train_options(dataset))

    def calibration_dataloader(self) -> DataLoader:
        """The training images, prepared as they will be in use."""
        return self._spread_loader(self._train)

    def val_dataloader(self) -> DataLoader:
        return self._spread_loader(self._val)

    def test_dataloader(self) -> DataLoader:
        return self._spread_loader(self._test)

    def _spread_loader(self, samples: _Samples) -> DataLoader:
        """A loader whose first batches already cover all the classes."""
        dataset, order = self._dataset(sorted(samples)), spread(range(len(samples)))
        return DataLoader(dataset, self.batch_size, sampler=order, num_workers=self.num_workers)


def _resize_to_cover(size: list[int], image: Any) -> Any:
    """Resize an image, keeping its aspect ratio, so that a crop of `size` leaves ImageNet's usual margin."""
    own = v2.functional.get_size(image)
    shorter_side = max(wanted * min(own) / side for wanted, side in zip(size, own))
    return v2.functional.resize(image, [round(shorter_side / 0.875)])


def _to_size(size: list[int], image: Tensor) -> Tensor:
    """Bring an image to the batch's size, since a detector's own preprocessing keeps each image's aspect ratio."""
    if (scale := max(wanted / side for wanted, side in zip(size, image.shape[1:]))) > 1:
        image = v2.functional.resize(image, [math.ceil(side * scale) for side in image.shape[1:]])
    return v2.functional.center_crop(image, size)


class _Images(Dataset):
    def __init__(self, samples: _Samples, transform: Transform) -> None:
        self._samples, self._transform = samples, transform

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self._samples[index]
        return self._transform(open_image(path)), label
