"""Small data sets on disk, in the formats that users have."""

import gzip
import struct

import numpy as np
import timm
import transformers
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


def write_timm(folder, labels=("red", "green", "blue")):
    """A tiny model as timm saves one, with preprocessing that is not ImageNet's."""
    arguments = {"channels": (16, 16, 16, 16), "layers": (1, 1, 1, 1)}
    settings = {"input_size": (3, 24, 24), "crop_pct": 0.75, "mean": (0.1, 0.2, 0.3), "interpolation": "bicubic"}
    model = timm.create_model("resnet18", num_classes=len(labels), pretrained_cfg_overlay=settings, **arguments)
    timm.models.save_for_hf(model, folder, {"label_names": list(labels)}, arguments, safe_serialization=True)
    return model.eval()


def write_transformers(folder, labels=("red", "green, lime", "blue")):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    config = transformers.ViTConfig(image_size=12, patch_size=4, id2label=dict(enumerate(labels)), **sizes)
    model = transformers.ViTForImageClassification(config)
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 12, "width": 12}).save_pretrained(folder)
    return model.eval()
