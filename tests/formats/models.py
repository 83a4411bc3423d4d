"""The models, data and options behind the saved files. The files depend on every line here, so only add to it."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.Conv2d(8, 4, 1)
        )

    def forward(self, x):
        return x + self.body(x)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.head = nn.Conv2d(3, 4, 3), nn.Sequential(Residual(), Residual()), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).relu().mean((2, 3)))


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 8, 2, 2), nn.Linear(8, 3)
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, 8)), nn.Parameter(torch.randn(1, 65, 8) / 4)
        self.layer = nn.TransformerEncoderLayer(8, 4, 16, dropout=0, batch_first=True, norm_first=True)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], 1)
        return self.head(self.layer(tokens + self.positions)[:, 0])


class Task(LightningModule):
    def __init__(self, build):
        super().__init__()
        self.network = build()

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, 0.9)


def images(count):
    """With no random numbers, which another version of PyTorch may draw differently."""
    waves = (torch.arange(count * 12, dtype=torch.float64) ** 2).sin().float()
    return F.interpolate(2 * waves.view(count, 3, 2, 2), 16, mode="bilinear")


def fit(task, *callbacks, ckpt_path=None):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(max_epochs=4, accelerator="cpu", callbacks=list(callbacks), num_sanity_val_steps=0, **quiet)
    loader = DataLoader(TensorDataset(images(32), torch.arange(32) % 3), 16)
    trainer.fit(task, loader, loader, ckpt_path=ckpt_path, weights_only=True)


def write_photos(root):
    for colour in ("blue", "red"):
        (root / colour).mkdir(parents=True)
        for index in range(10):
            Image.new("RGB", (8, 8), colour).save(root / colour / f"{index}.png")


MIXED = {"dimensions": ["blocks", "resolution"]}
# Each entry has a model and its options.
CUTS = {
    "channels": (Cnn, {"keep_macs": 0.5, "round_to": 1}),
    "heads": (Vit, {"keep_macs": 0.6, "dimensions": ["heads"], "round_to": 1}),
    "blocks": (Cnn, {"keep_macs": 0.8, "dimensions": ["blocks"]}),
    "resize": (Vit, {"keep_macs": 0.5, "dimensions": ["resolution"]}),
    "first-token": (Vit, {"keep_macs": 0.95, "dimensions": ["blocks", "channels"]}),
}
PRUNERS = {
    "widths": (Vit, {"keep_macs": 0.6, "round_to": 1, "recover": 2}),
    "mixed": (Cnn, {"keep_macs": 0.13, "recover": 2, **MIXED}),
    "weights": (Cnn, {"sparsity": 0.5, "granularity": "weight", "recover": 2}),
}
RUNS = {
    "ramp": (Cnn, {"keep_macs": 0.5, "round_to": 1, "start_epoch": 0, "end_epoch": 2, "distill": 1.0}),
    "refit": (Vit, {**PRUNERS["widths"][1], "calibration_batches": 2, "start_epoch": 2}),
    "mixed": (Cnn, {**PRUNERS["mixed"][1], "start_epoch": 2}),
    "shrunk": (Cnn, {**PRUNERS["mixed"][1], "start_epoch": 2, "shrink_at_target": True}),
}
