"""Small data sets, held whole on the training device and augmented a batch at a time."""

import gzip
import math
import struct
import zlib
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from prune_kit.compat.extras import require
from prune_kit.recipes.data import ImageData, existing_folder, split

_DOWNLOAD_HINT = "Set the data's root, or download: true."


def shift_and_flip(images: Tensor, shift: int, flip: bool, generator: torch.Generator) -> Tensor:
    """Move each image by up to `shift` pixels, filling with black, and mirror half of them, in one gather."""
    count, _, height, width = images.shape
    device = images.device
    offsets = torch.randint(2 * shift + 1, (2, count, 1), generator=generator, device=device)
    rows = offsets[0] + torch.arange(height, device=device)
    columns = offsets[1] + torch.arange(width, device=device)
    if flip:
        mirrored = torch.rand(count, 1, generator=generator, device=device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    each = torch.arange(count, device=device)[:, None, None]
    moved = F.pad(images, [shift] * 4)[each, :, rows[:, :, None], columns[:, None, :]]
    return moved.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)


class _Images(Dataset):
    def __init__(self, data: "InMemory", images: Tensor, labels: Tensor) -> None:
        device = data.trainer.strategy.root_device if data.trainer else torch.device("cpu")
        self.data = data
        self.images, self.labels = images.to(device), labels.to(device)
        self.mean, self.std = (255 * torch.tensor(v, device=device).view(-1, 1, 1) for v in (data.mean, data.std))
        self.augment_by: DistributedSampler | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        images, labels = self.__getitems__([index])
        return images[0], labels[0]

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        chosen = torch.tensor(indices).to(self.images.device, non_blocking=True)
        images = self.images[chosen]
        if sampler := self.augment_by:
            generator = torch.Generator(images.device).manual_seed(hash((sampler.seed, sampler.epoch, indices[0])))
            images = shift_and_flip(images, self.data.shift, self.data.flip, generator)
        images = (images - self.mean) / self.std
        if images.shape[1:] != self.data.image_shape:
            images = F.interpolate(images, self.data.image_shape[1:], mode="bilinear")
        return images, self.labels[chosen]


class InMemory(ImageData, ABC):
    """Validation images are held out of the training set, so that the test set decides nothing."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    shift = 0
    flip = False

    def __init__(self, batch_size: int, image_size: int, val_fraction: float) -> None:
        super().__init__(batch_size, image_size, val_fraction)
        self.image_shape = (len(self.mean), image_size, image_size)

    @abstractmethod
    def _read(self, train: bool) -> tuple[Tensor, Tensor]:
        """uint8 images of shape [N, C, H, W], and int64 labels."""

    def setup(self, stage: str) -> None:
        images, labels = self._read(train=stage != "test")
        if stage == "test":
            self._test = images, labels
        else:
            self._train, self._val = ((images[part], labels[part]) for part in split(len(labels), self.val_fraction))

    def train_dataloader(self) -> DataLoader:
        dataset = _Images(self, *self._train)
        options = self._train_options(dataset)
        dataset.augment_by = options["sampler"]
        return DataLoader(dataset, collate_fn=tuple, **options)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(_Images(self, *self._val), self.batch_size, collate_fn=tuple)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(_Images(self, *self._test), self.batch_size, collate_fn=tuple)


class Digits(InMemory):
    """scikit-learn's 1,797 handwritten digits of 8×8 pixels. It needs no download.

    Args:
        batch_size: Images a batch.
        image_size: Side to resize the images to.
        val_fraction: Fraction of the training set that is held out for validation.

    Raises:
        ValueError: If a size or `val_fraction` is out of range.

    Example:
        >>> from prune_kit.recipes import Digits
        >>> Digits(image_size=16).image_shape
        (1, 16, 16)
    """

    num_classes = 10
    mean, std = (0.305,), (0.376,)

    def __init__(self, *, batch_size: int = 64, image_size: int = 8, val_fraction: float = 0.2) -> None:
        require("demo", "The digits data set")
        super().__init__(batch_size, image_size, val_fraction)
        self.save_hyperparameters(logger=False)

    def _read(self, train: bool) -> tuple[Tensor, Tensor]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        part = split(len(digits.target), 0.15)[0 if train else 1]
        images = torch.from_numpy(digits.images[part, None] * 255 / 16).round().to(torch.uint8)
        return images, torch.from_numpy(digits.target[part]).long()


class FashionMNIST(InMemory):
    """Fashion-MNIST (Zalando Research, MIT licence), shifted by up to 2 pixels and flipped.

    Args:
        root: A folder of the four .gz files, or one that torchvision downloaded them into.
        download: Fetch the files if they aren't there.
        batch_size: Images a batch.
        image_size: Side to resize the images to.
        val_fraction: Fraction of the training set that is held out for validation.

    Raises:
        ValueError: If a size or `val_fraction` is out of range.

    Example:
        >>> from prune_kit.recipes import FashionMNIST
        >>> FashionMNIST(root="data").image_shape
        (1, 28, 28)
    """

    num_classes = 10
    mean, std = (0.286,), (0.353,)
    shift, flip = 2, True

    def __init__(
        self,
        *,
        root: str = "data",
        download: bool = False,
        batch_size: int = 128,
        image_size: int = 28,
        val_fraction: float = 0.05,
    ) -> None:
        super().__init__(batch_size, image_size, val_fraction)
        self.save_hyperparameters(logger=False)
        self.root, self.download = root, download

    def _find(self, name: str) -> Path | None:
        root = Path(self.root).expanduser()
        return next((path for path in (root / name, root / "FashionMNIST" / "raw" / name) if path.is_file()), None)

    def prepare_data(self) -> None:
        if self.download and self._find("t10k-labels-idx1-ubyte.gz") is None:
            torchvision.datasets.FashionMNIST(self.root, download=True)

    def _read(self, train: bool) -> tuple[Tensor, Tensor]:
        folder = existing_folder(self.root, _DOWNLOAD_HINT)
        arrays = []
        for kind in ("images-idx3", "labels-idx1"):
            name = f"{'train' if train else 't10k'}-{kind}-ubyte.gz"
            if (path := self._find(name)) is None:
                raise FileNotFoundError(f"The data folder {folder.absolute()} has no {name}. {_DOWNLOAD_HINT}")
            arrays.append(_read_idx(path))
        images, labels = arrays
        if len(images) != len(labels):
            raise ValueError(f"{folder} holds {len(images)} images but {len(labels)} labels.")
        return images[:, None], labels.long()


def _read_idx(path: Path) -> Tensor:
    try:
        content = gzip.decompress(path.read_bytes())
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        return torch.tensor(np.frombuffer(content, np.uint8, math.prod(shape), 4 + 4 * len(shape)).reshape(shape))
    except (OSError, EOFError, zlib.error, struct.error, IndexError, ValueError, OverflowError) as error:
        raise ValueError(f"{path} is damaged or not a gzipped IDX file: {error}") from error


class CIFAR10(InMemory):
    """CIFAR-10, shifted by up to 4 pixels and flipped.

    Args:
        root: The folder that torchvision downloads the data set into.
        download: Fetch the files if they aren't there.
        batch_size: Images a batch.
        image_size: Side to resize the images to.
        val_fraction: Fraction of the training set that is held out for validation.

    Raises:
        ValueError: If a size or `val_fraction` is out of range.

    Example:
        >>> from prune_kit.recipes import CIFAR10
        >>> CIFAR10(root="data").image_shape
        (3, 32, 32)
    """

    num_classes = 10
    mean, std = (0.491, 0.482, 0.447), (0.247, 0.243, 0.262)
    shift, flip = 4, True
    _source = torchvision.datasets.CIFAR10

    def __init__(
        self,
        *,
        root: str = "data",
        download: bool = False,
        batch_size: int = 128,
        image_size: int = 32,
        val_fraction: float = 0.05,
    ) -> None:
        super().__init__(batch_size, image_size, val_fraction)
        self.save_hyperparameters(logger=False)
        self.root, self.download = root, download

    def prepare_data(self) -> None:
        if self.download:
            self._source(self.root, download=True)

    def _read(self, train: bool) -> tuple[Tensor, Tensor]:
        folder = existing_folder(self.root, _DOWNLOAD_HINT)
        try:
            source = self._source(folder, train=train)
        except RuntimeError as error:
            raise FileNotFoundError(
                f"The data folder {folder.absolute()} has no intact {self._source.base_folder}. {_DOWNLOAD_HINT}"
            ) from error
        return torch.from_numpy(source.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(source.targets)


class CIFAR100(CIFAR10):
    """CIFAR-100, shifted by up to 4 pixels and flipped.

    Args:
        root: The folder that torchvision downloads the data set into.
        download: Fetch the files if they aren't there.
        batch_size: Images a batch.
        image_size: Side to resize the images to.
        val_fraction: Fraction of the training set that is held out for validation.

    Raises:
        ValueError: If a size or `val_fraction` is out of range.

    Example:
        >>> from prune_kit.recipes import CIFAR100
        >>> CIFAR100(root="data").num_classes
        100
    """

    num_classes = 100
    mean, std = (0.507, 0.487, 0.441), (0.267, 0.256, 0.276)
    _source = torchvision.datasets.CIFAR100
