"""Images on disk, in one folder per class."""

from pathlib import Path

import torch
import torchvision
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.datasets.folder import IMG_EXTENSIONS
from torchvision.transforms import v2

from prune_kit.recipes.data import ImageData, existing_folder, split

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet, which pretrained weights expect


class ImageFolder(ImageData):
    """Images in root/train/CLASS/, with optional root/val and root/test, or simply in root/CLASS/.

    Args:
        root: The data folder.
        batch_size: Images a batch.
        image_size: Side to crop the images to.
        val_fraction: Share of the training images that is held out, where there is no val folder.
        num_workers: Processes that decode images.
    """

    def __init__(
        self, *, root: str, batch_size: int = 64, image_size: int = 224, val_fraction: float = 0.1, num_workers: int = 4
    ) -> None:
        super().__init__(batch_size, image_size, val_fraction)
        self.save_hyperparameters(logger=False)
        self.root = existing_folder(root)
        self.train_folder = self.root / "train" if (self.root / "train").is_dir() else self.root
        self.classes = _class_names(self.train_folder)
        self.num_classes, self.image_shape = len(self.classes), (3, image_size, image_size)
        self.num_workers = num_workers

    def setup(self, stage: str) -> None:
        normalise = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(_MEAN, _STD)]
        augment = v2.Compose([v2.RandomResizedCrop(self.image_size), v2.RandomHorizontalFlip(), *normalise])
        crop = v2.Compose([v2.Resize(round(self.image_size / 0.875)), v2.CenterCrop(self.image_size), *normalise])
        train = _Folder(self.train_folder, self.classes, augment)
        self._train: Dataset = train
        self._val: Dataset
        if val := self._split_folder("val", "valid", "validation"):
            self._val = _Folder(val, self.classes, crop)
        else:
            kept, held = split(len(train), self.val_fraction)
            self._train, self._val = Subset(train, kept), Subset(_Folder(self.train_folder, self.classes, crop), held)
        if stage == "test":
            if (test := self._split_folder("test")) is None:
                raise FileNotFoundError(f"{self.root} has no test folder beside a train folder. Use validate instead.")
            self._test = _Folder(test, self.classes, crop)

    def _split_folder(self, *names: str) -> Path | None:
        if self.train_folder == self.root:
            return None
        return next((self.root / name for name in names if (self.root / name).is_dir()), None)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self._train, num_workers=self.num_workers, **self._train_options(self._train))

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self._val, self.batch_size, num_workers=self.num_workers)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self._test, self.batch_size, num_workers=self.num_workers)


class _Folder(torchvision.datasets.ImageFolder):
    """Numbers its classes as the training folder does, even where it lacks some."""

    def __init__(self, folder: Path, classes: list[str], transform: v2.Compose) -> None:
        self._training_classes = classes
        super().__init__(folder, transform, loader=_open_image, is_valid_file=_is_image)

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        names = _class_names(Path(directory))
        if unknown := sorted(set(names) - set(self._training_classes)):
            raise ValueError(f"{directory} has classes that the training folder lacks: {', '.join(unknown)}.")
        return names, {name: self._training_classes.index(name) for name in names}


def _class_names(folder: Path) -> list[str]:
    # Jupyter and macOS archives leave folders of their own, which would count as classes.
    names = sorted(
        path.name for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX"))
    )
    if not names:
        raise FileNotFoundError(f"{folder} has no class folders. Put the images of each class in a folder of its own.")
    return names


def _is_image(path: str) -> bool:
    return path.lower().endswith(IMG_EXTENSIONS) and not Path(path).name.startswith(".")


def _open_image(path: str) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise OSError(f"The image {path} can't be read: {error}") from None
