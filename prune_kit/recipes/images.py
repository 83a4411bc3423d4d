"""Finding the images in a folder, and decoding one."""

import functools
import os
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms import v2

_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}  # Pillow names these, and needs other programs for them
_NOTES = {".csv", ".db", ".html", ".ini", ".json", ".md", ".tsv", ".txt", ".xml", ".yaml", ".yml"}
_NEARLY_WHITE = 224


def is_visible(name: str) -> bool:
    """Whether a path is the user's own. Jupyter and macOS archives leave hidden files and folders."""
    return not name.startswith((".", "__MACOSX"))


@functools.cache
def _formats() -> dict[str, str]:
    known = Image.registered_extensions()
    return {suffix: name for suffix, name in known.items() if name in Image.OPEN and name not in _NOT_PICTURES}


def is_image(path: Path) -> bool:
    """Whether the file is an image, going by its name, or else by its first bytes."""
    if not is_visible(path.name) or (suffix := path.suffix.lower()) in _NOTES:
        return False
    if suffix in _formats():
        return True
    try:
        Image.open(path, formats=sorted(set(_formats().values()))).close()
    except (OSError, Image.DecompressionBombError):
        return False
    return True


def images_under(folder: Path, unread: list[Path]) -> list[Path]:
    """At any depth, in a fixed order. Files that are neither images nor notes are added to `unread`."""
    found = []
    for parent, _, names in sorted(os.walk(folder, followlinks=True)):
        if all(map(is_visible, Path(parent).relative_to(folder).parts)):
            for path in (Path(parent, name) for name in sorted(names) if is_visible(name)):
                if is_image(path):
                    found.append(path)
                elif path.suffix.lower() not in _NOTES:
                    unread.append(path)
    return found


def warn_left_out(paths: list[Path], reason: str) -> None:
    if paths:
        others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        warnings.warn(f"Left out {paths[0]}{others}: {reason}.", stacklevel=1)


def open_image(path: Path) -> Image.Image | Tensor:
    """An RGB image, or where 8 bits can't hold it, a [3, H, W] tensor of values from 0 to 1."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if not image.mode.startswith(("I", "F")):
                return _on_background(image.convert("RGBA")) if image.has_transparency_data else image.convert("RGB")
            values = torch.from_numpy(np.array(image, dtype=np.float32))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise OSError(f"The image {path} can't be read: {error}") from None
    low, high = values.min().item(), values.max().item()
    white = next((top for top in ((1, 255) if image.mode == "F" else (65535,)) if low >= 0 and high <= top), None)
    if white is None:
        raise ValueError(
            f"The 32-bit image {path} holds values from {low:g} to {high:g}, so its black and white are unknown. "
            "Scale the images to 16 bits, or to floats from 0 to 1."
        )
    return (values / white).expand(3, -1, -1)


def scale_pixels(image: Image.Image | Tensor) -> Tensor:
    """The image as a tensor of values from 0 to 1, with no normalisation."""
    return v2.functional.to_dtype(v2.functional.to_image(image), torch.float32, scale=True).as_subclass(Tensor)


def _on_background(image: Image.Image) -> Image.Image:
    """White shows through the transparent parts, or black where the picture itself is nearly white."""
    opacity = np.asarray(image.getchannel("A"))
    if not opacity.any():  # some programs leave the fourth channel at zero
        return image.convert("RGB")
    is_light = np.average(np.asarray(image.convert("L")), weights=opacity.astype(np.float32)) > _NEARLY_WHITE
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image).convert("RGB")
