"""Trained models with their data and their true metric, behind one interface: see `Subject`.

    subject = load("minilm", "data", "cpu")
    small = prune_kit.prune(subject.model, subject.example, subject.calibration(), keep_macs=0.5)
    print(subject.score(small), subject.score(subject.simpler(3)))

The data folder holds checkouts of public repositories, under their own names. Each subject's file says which it reads.
Models come from the Hugging Face hub, or from a folder such as `data/distilbert/distilgpt2` if there is one.
"""

import importlib
from pathlib import Path
from typing import Any

import torch

from benchmarks.subjects.subject import Subject

# The module and the class. They are imported on demand, so that a subject needs only its own libraries.
SUBJECTS = {
    "unet": ("unet", "UNet"),
    "caltech": ("caltech", "Caltech"),
    "resnet50": ("imagenet", "ResNet50"),
    "vit_b": ("imagenet", "ViTB"),
    "distilbert": ("distilbert", "DistilBert"),
    "minilm": ("minilm", "MiniLM"),
    "distilgpt2": ("distilgpt2", "DistilGPT2"),
    "detr": ("detr", "Detr"),
    "imdn": ("imdn", "IMDN"),
}


def load(name: str, folder: str | Path, device: str | torch.device = "cpu", **options: Any) -> Subject:
    """`options` are those of `Subject`, and any that the subject's own class adds."""
    if name not in SUBJECTS:
        raise ValueError(f"There is no subject {name!r}; choose from {', '.join(SUBJECTS)}.")
    module, kind = SUBJECTS[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), kind)(Path(folder), device, **options)
