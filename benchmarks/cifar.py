"""CIFAR-10 (Krizhevsky), held on the device, and the recipes that the transfer category trains by."""

import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image

from benchmarks import fashion
from benchmarks.catalogue import data_folder
from benchmarks.fashion import DEVICE
from benchmarks.pretrained import normalised, pretrained
from prune_kit.recipes.in_memory import shift_and_flip
from prune_kit.recipes.networks import classifier_network

CLASSES, SHIFT, HELD_OUT = 10, 4, 5000
Split = tuple[Tensor, Tensor]


class Recipe(NamedTuple):
    """A pretrained model is tuned by AdamW, with label smoothing. Another trains by the accuracy category's SGD."""

    model: str
    is_pretrained: bool
    samples: int
    size: int
    batch: int
    epochs: int
    rate: float

    def network(self, seed: int) -> nn.Module:
        model = pretrained(self.model, data_folder()) if self.is_pretrained else None
        torch.manual_seed(seed)
        if model is None:
            model = classifier_network(self.model, None, CLASSES, 3, small_stem=True)
        else:
            model.reset_classifier(CLASSES)
        return model.to(DEVICE, memory_format=torch.channels_last)

    def inputs(self, images: Tensor) -> Tensor:
        images = normalised(images, self.model if self.is_pretrained else "resnet50")
        return F.interpolate(images.to(memory_format=torch.channels_last), self.size, mode="bilinear")


def decode(root: Path, target: Path, held_out: bool) -> None:
    """Read the folders once, for all processes. With `held_out`, a part of the training set stands for the test set."""

    def read(split: str) -> Split:
        paths, labels = zip(*ImageFolder(root / split).samples)
        with ThreadPoolExecutor() as pool:
            images = torch.stack(list(pool.map(functools.partial(decode_image, mode="RGB"), paths)))
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        return images[order], torch.tensor(labels)[order]

    train = read("train")
    parts = zip(*(tensor.tensor_split([-HELD_OUT]) for tensor in train)) if held_out else (train, read("test"))
    torch.save(list(parts), target)


@functools.cache
def splits(path: Path) -> list[Split]:
    return [(images.to(DEVICE), labels.to(DEVICE)) for images, labels in torch.load(path)]


class Shuffled:
    """Training batches, shifted, flipped and then enlarged."""

    def __init__(self, recipe: Recipe, train: Split, seed: int) -> None:
        self.recipe, (self.images, self.labels) = recipe, (tensor[: recipe.samples] for tensor in train)
        self.generator = torch.Generator(DEVICE).manual_seed(seed)

    def __len__(self) -> int:
        return len(self.labels) // self.recipe.batch

    def __iter__(self) -> Iterator[Split]:
        batch = self.recipe.batch
        order = torch.randperm(len(self.labels), generator=self.generator, device=DEVICE)[: len(self) * batch]
        images = shift_and_flip(self.images[order], SHIFT, True, self.generator)
        return zip(map(self.recipe.inputs, images.split(batch)), self.labels[order].split(batch))


class Training(LightningModule):
    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = model, recipe

    def training_step(self, batch: Split) -> Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1], label_smoothing=0.1 * self.recipe.is_pretrained)

    def configure_optimizers(self) -> dict:
        rate, steps = self.recipe.rate, int(self.trainer.estimated_stepping_batches)
        if self.recipe.is_pretrained:
            optimizer = torch.optim.AdamW(self.parameters(), rate, fused=True)
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.15, cycle_momentum=False)
        else:
            optimizer, schedule = fashion.recipe(self, rate, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def fit(model: nn.Module, data: Shuffled, callbacks: Sequence[Callback] = ()) -> None:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    precision = "bf16-mixed" if DEVICE == "cuda" else "32-true"
    trainer = Trainer(max_epochs=data.recipe.epochs, devices=1, precision=precision, callbacks=list(callbacks), **quiet)
    trainer.fit(Training(model, data.recipe).train(), data)


@torch.no_grad()
def accuracy(model: nn.Module, recipe: Recipe, test: Split) -> float:
    model.eval()
    with torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda"):
        answers = [model(recipe.inputs(part)).argmax(1) for part in test[0].tensor_split(math.ceil(len(test[0]) / 500))]
    return 100 * float((torch.cat(answers) == test[1]).float().mean())
