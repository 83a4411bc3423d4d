"""Fine-tune a pretrained timm ResNet under a new head, and end with a model of half the MACs.

Usage: python examples/fine_tune.py FOLDER, which has a subfolder of images for each class.
It needs `pip install timm`, and downloads the weights on first use.
"""

import sys

import timm
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer, seed_everything

import prune_kit
from prune_kit.callbacks import PruningCallback
from prune_kit.recipes import ImageFolder


class FineTuning(LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]), batch[1], label_smoothing=0.1)

    def validation_step(self, batch):
        self.log("val_acc", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


if len(sys.argv) != 2:
    sys.exit(__doc__)
seed_everything(0)
data = ImageFolder(root=sys.argv[1], image_size=128, batch_size=64, num_workers=0)
data.setup("fit")

# The dense model learns for 45% of the run. It is then cut once, and refitted on training batches.
pruning = PruningCallback(keep_macs=0.5)
Trainer(max_epochs=4, devices=1, callbacks=[pruning]).fit(FineTuning(len(data.classes)), data)
prune_kit.save(pruning.pruner.shrink().network, "pruned.pt")
