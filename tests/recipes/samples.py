"""Small data sets on disk, in the formats that users have."""

import gzip
import struct

import numpy as np
from PIL import Image


def write_fashion(folder, count=40):
    """Four IDX files, in which every pixel of image i is i + 1 and its label is i % 10."""
    folder.mkdir(parents=True, exist_ok=True)
    images = np.arange(1, count + 1, dtype=np.uint8).repeat(28 * 28)
    labels = np.arange(count, dtype=np.uint8) % 10
    for part in ("train", "t10k"):
        header = struct.pack(">4I", 2051, count, 28, 28)
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + images.tobytes()))
        header = struct.pack(">2I", 2049, count)
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(header + labels.tobytes()))
    return folder


def write_images(folder, classes=("blue", "red"), count=4):
    """One folder of plain-coloured images for each colour name."""
    for colour in classes:
        (folder / colour).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (20, 24), colour).save(folder / colour / f"{index}.png")
    return folder
