"""Prune a ResNet-18 to the 2:4 pattern under Lightning Fabric, in a run that resumes where it was stopped.

For two processes: fabric run --devices 2 examples/fabric_loop.py
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric

import prune_kit
from prune_kit.recipes import Digits, ImageClassifier

EPOCHS, RAMP_EPOCHS = 6, 3
CHECKPOINT = Path("fabric.ckpt")

fabric = Fabric()
fabric.seed_everything(0)
network = ImageClassifier(arch="resnet18", num_classes=10, image_shape=(1, 8, 8)).network
model, optimizer = fabric.setup(network, torch.optim.SGD(network.parameters(), lr=0.02, momentum=0.9))
data = Digits()
data.setup("fit")
loader = fabric.setup_dataloaders(data.train_dataloader())

# The pruner takes the network itself, not Fabric's wrapper. Ranks hold equal weights, so they pick equal masks.
pruner = prune_kit.Pruner(network, granularity="2:4")
pruner.attach(optimizer)

state = {"model": model, "optimizer": optimizer, "pruner": pruner, "epoch": 0}
if CHECKPOINT.exists():
    fabric.load(CHECKPOINT, state)

for epoch in range(state["epoch"], EPOCHS):
    pruner.step(min(epoch / RAMP_EPOCHS, 1.0))
    for images, labels in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        fabric.backward(loss)
        optimizer.step()
    fabric.save(CHECKPOINT, state | {"epoch": epoch + 1})
    fabric.print(f"epoch {epoch}: loss {loss:.3f}, {pruner.summary()['sparsity']:.0%} pruned")
