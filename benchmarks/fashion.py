"""The accuracy protocol: Fashion-MNIST (Zalando Research, MIT licence), held on the device, and one training recipe."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from prune_kit.recipes.in_memory import FashionMNIST, shift_and_flip
from prune_kit.recipes.networks import classifier_network

BATCH = 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@functools.cache
def images_and_labels(train: bool) -> tuple[Tensor, Tensor]:
    data = FashionMNIST(root=os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    images, labels = data._read(train)
    return images.to(DEVICE), labels.to(DEVICE)


def normalised(images: Tensor) -> Tensor:
    return (images / 255 - FashionMNIST.mean[0]) / FashionMNIST.std[0]


class Shuffled:
    """Training batches, shifted by up to 2 pixels and flipped."""

    def __init__(self, images: Tensor, labels: Tensor, seed: int) -> None:
        self.images, self.labels = images, labels
        self.generator = torch.Generator(DEVICE).manual_seed(seed)

    def __len__(self) -> int:
        return len(self.labels) // BATCH

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self.labels), generator=self.generator, device=DEVICE)[: len(self) * BATCH]
        images = normalised(shift_and_flip(self.images[order], 2, True, self.generator))
        return zip(images.split(BATCH), self.labels[order].split(BATCH))


def network(arch: str, seed: int) -> nn.Module:
    """With a 3×3, stride-1, one-channel stem and no max-pool."""
    torch.manual_seed(seed)
    model = classifier_network(arch, None, 10, 1, small_stem=True)
    return model.to(DEVICE, memory_format=torch.channels_last)


def recipe(model: nn.Module, rate: float, steps: int) -> tuple[torch.optim.SGD, torch.optim.lr_scheduler.OneCycleLR]:
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.15, cycle_momentum=False)
    return optimizer, schedule


class Training(LightningModule):
    def __init__(self, model: nn.Module, rate: float) -> None:
        super().__init__()
        self.model, self.rate = model, rate

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> dict:
        optimizer, schedule = recipe(self, self.rate, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def fit(model: nn.Module, data: Iterable, epochs: int, rate: float, callbacks: Sequence[Callback] = ()) -> nn.Module:
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(
        max_epochs=epochs,
        devices=1,
        precision="bf16-mixed",
        callbacks=list(callbacks),
        enable_model_summary=False,
        **quiet,
    )
    trainer.fit(Training(model, rate).train(), data)
    return model.to(DEVICE)


@torch.no_grad()
def logits(model: nn.Module, images: Tensor) -> Tensor:
    model.eval()
    return torch.cat([model(normalised(part)) for part in images.split(2000)])


def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return 100 * float((logits(model, images).argmax(1) == labels).float().mean())
