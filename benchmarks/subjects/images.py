"""Images are read once and held as bytes, which take a quarter of the memory of floats."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from benchmarks.pretrained import normalised

CENTRE_CROP = v2.Compose([v2.Resize(256), v2.CenterCrop(224)])


def photos_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))


def read_images(paths: Sequence[Path], transform: Callable[[Image.Image], Image.Image], mode: str = "RGB") -> Tensor:
    """`transform` must give all images one size."""

    def read(path: Path) -> Tensor:
        with Image.open(path) as image:
            return v2.functional.pil_to_tensor(transform(image.convert(mode)))

    with ThreadPoolExecutor() as pool:
        return torch.stack(list(pool.map(read, paths)))


class Normalised(Dataset):
    """Images as floats, normalised as for that model of `pretrained.MODELS`."""

    def __init__(self, images: Tensor, model: str = "resnet50") -> None:
        self.images, self.model = images, model

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        return normalised(self.images[index], self.model)

    def batches(self, size: int, device: torch.device) -> Iterator[Tensor]:
        return (normalised(part.to(device), self.model) for part in self.images.split(size))
