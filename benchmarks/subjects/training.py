"""Subjects that are trained here, from a pretrained backbone. The data stays on the device, so a GPU is kept busy."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from benchmarks.pretrained import normalised
from benchmarks.subjects.subject import Subject
from prune_kit.storage.atomic import atomic_write

RATE = 1e-3


class TrainedSubject(Subject):
    """The first use of `model` trains it, and keeps the weights in the data folder. `steps` shortens that run."""

    steps: int
    training_batch_size: int
    size: tuple[int, int]
    smallest_crop: float  # as a fraction of an image's side

    def __init__(self, *args: Any, steps: int | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.steps = steps or self.steps

    @abstractmethod
    def untrained(self) -> nn.Module:
        """The pretrained backbone under new layers."""

    @abstractmethod
    def read(self, split: str) -> tuple[Tensor, Tensor]:
        """Images as bytes, and a label or a mask for each."""

    @staticmethod
    @abstractmethod
    def loss(logits: Tensor, labels: Tensor) -> Tensor: ...

    @property
    def weights_file(self) -> Path:
        name = f"{type(self).__name__.lower()}-{self.steps}-steps{'-held-out' if self.held_out else ''}"
        return self.folder / "trained" / f"{name}.safetensors"

    def dense(self) -> nn.Module:
        with torch.random.fork_rng():  # a cut must not depend on whether the weights were there already
            torch.manual_seed(0)
            model = self.untrained()
            if not self.weights_file.exists():
                self.fit(model)
                self.weights_file.parent.mkdir(exist_ok=True)
                with atomic_write(self.weights_file) as temporary:
                    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, temporary)
        model.load_state_dict(load_file(self.weights_file))
        return model

    def fit(self, model: nn.Module, callbacks: Sequence[Callback] = ()) -> None:
        """Train in place by the subject's recipe. Lightning leaves the model on the CPU."""
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        precision = "bf16-mixed" if self.device.type == "cuda" else "32-true"
        devices = [self.device.index or 0] if self.device.type == "cuda" else 1
        trainer = Trainer(
            accelerator=self.device.type,
            devices=devices,
            precision=precision,
            max_epochs=1,
            callbacks=list(callbacks),
            **quiet,
        )
        trainer.fit(Training(model.to(memory_format=self.layout), self).train(), RandomCrops(self))


class RandomCrops:
    """All steps of a run as one epoch, of random crops and flips."""

    def __init__(self, subject: TrainedSubject) -> None:
        self.subject = subject
        self.images, self.labels = (tensor.to(subject.device) for tensor in subject.read("train"))

    def __len__(self) -> int:
        return self.subject.steps

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        # All is drawn ahead and copied once, since a copy in each step would make the host wait for the GPU.
        subject, generator = self.subject, torch.Generator().manual_seed(0)
        count = len(self) * subject.training_batch_size
        passes = [torch.randperm(len(self.images), generator=generator) for _ in range(count // len(self.images) + 1)]
        side, flip, x, y = torch.rand(4, count, generator=generator)
        side = subject.smallest_crop + (1 - subject.smallest_crop) * side
        affine = torch.zeros(count, 2, 3)
        affine[:, 0, 0], affine[:, 1, 1] = torch.where(flip < 0.5, -side, side), side
        affine[:, 0, 2], affine[:, 1, 2] = (2 * x - 1) * (1 - side), (2 * y - 1) * (1 - side)
        draws = (torch.cat(passes)[:count], affine)
        return map(self.batch, *(draw.to(subject.device).split(subject.training_batch_size) for draw in draws))

    def batch(self, rows: Tensor, affine: Tensor) -> tuple[Tensor, Tensor]:
        grid = F.affine_grid(affine, [len(rows), 3, *self.subject.size], align_corners=False)
        images = F.grid_sample(self.images[rows].float(), grid, "bilinear", "border", align_corners=False)
        labels = self.labels[rows]
        if labels.ndim == 3:  # masks follow the image
            labels = F.grid_sample(labels[:, None].float(), grid, "nearest", "border", align_corners=False)[:, 0]
        return normalised(images, "resnet50").contiguous(memory_format=self.subject.layout), labels.long()


class Training(LightningModule):
    def __init__(self, model: nn.Module, subject: TrainedSubject) -> None:
        super().__init__()
        self.model, self.loss, self.steps = model, subject.loss, subject.steps

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), RATE, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, self.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
