"""Prune a segmentation network, whose output is a dict and whose head reads two feature maps.

The command takes the same module by its class path:
prune-kit fit --model examples.segmentation.Segmenter --pruning.keep_macs 0.5
"""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import prune_kit
from prune_kit.callbacks import PruningCallback


def discs(count, seed, side=64):
    """Noisy pictures of one coloured disc each. A pixel's class is the disc's colour, or 0 outside it."""
    generator = torch.Generator().manual_seed(seed)
    centres = side * torch.rand(2, count, 1, 1, generator=generator)
    pixels = torch.arange(side)
    inside = (pixels[:, None] - centres[0]).hypot(pixels - centres[1]) < side / 3
    masks = inside * torch.randint(1, 4, (count, 1, 1), generator=generator)
    images = F.one_hot(masks, 4).permute(0, 3, 1, 2)[:, 1:] + torch.randn(count, 3, side, side, generator=generator)
    return TensorDataset(images, masks)


class Segmenter(LightningModule):
    def __init__(self, images: int = 256):
        super().__init__()
        self.images = images
        self.network = lraspp_mobilenet_v3_large(num_classes=4, weights_backbone=None)
        for layer in self.network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 0.1  # MobileNetV3's 0.01 is too slow for so short a run
        self.iou = MulticlassJaccardIndex(4)

    def forward(self, images):
        return self.network(images)["out"]

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.iou.update(self(batch[0]), batch[1])
        self.log("val_iou", self.iou, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-3)

    def train_dataloader(self):
        return DataLoader(discs(self.images, seed=0), 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(discs(self.images // 4, seed=1), 16)


if __name__ == "__main__":
    seed_everything(0)
    # No ignore list: the layers that make the output keep their width by themselves.
    pruning = PruningCallback(keep_macs=0.5, start_epoch=3, end_epoch=5, shrink_at_target=True)
    Trainer(max_epochs=8, devices=1, callbacks=[pruning]).fit(Segmenter())
    prune_kit.report(pruning, "report.html", title="LR-ASPP on discs")
