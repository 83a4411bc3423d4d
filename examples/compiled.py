"""Zero 80% of a compiled ResNet's (K, C) kernels, with a penalty of your own built on the fused op."""

import torch
import torch.nn.functional as F
import torchvision
from lightning.pytorch import LightningModule, Trainer, seed_everything

import prune_kit
from prune_kit.callbacks import PruningCallback
from prune_kit.recipes import Digits


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torchvision.models.resnet18(num_classes=10)
        self.network.conv1 = torch.nn.Conv2d(1, 64, 3, padding=1, bias=False)

    @torch.compile(fullgraph=True)
    def loss(self, images, labels):
        weights = [layer.weight for layer in self.network.modules() if isinstance(layer, torch.nn.Conv2d)]
        sums = prune_kit.filter_l1(weights)  # one launch for all convs, inside the graph
        # The square root pushes hardest on the kernels that are already small.
        return F.cross_entropy(self.network(images), labels) + 1e-6 * (sums.flat + 1e-4).sqrt().sum()

    def training_step(self, batch):
        loss = self.loss(*batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


seed_everything(0)
module = Classifier()
pruning = PruningCallback(granularity="kernel", sparsity=0.8, start_epoch=1, end_epoch=4)
Trainer(max_epochs=6, devices=1, callbacks=[pruning], enable_checkpointing=False).fit(module, Digits())

for name, sums in pruning.filter_sums.items():
    print(f"{name:32} {(sums == 0).float().mean():4.0%} of {sums.numel()} kernels are zero")
