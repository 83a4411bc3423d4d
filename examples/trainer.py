"""Train a ResNet-18 with Lightning, halve its MACs on the way, and load the best checkpoint as a smaller model."""

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

import prune_kit
from prune_kit.callbacks import PruningCallback
from prune_kit.recipes import Digits, ImageClassifier


def build():
    return ImageClassifier(arch="resnet18", num_classes=10, image_shape=(1, 8, 8))


seed_everything(0)
pruning = PruningCallback(keep_macs=0.5)
best = ModelCheckpoint(monitor="val_acc", mode="max")  # only epochs at the target compete
trainer = Trainer(max_epochs=6, devices=1, callbacks=[pruning, best])
trainer.fit(build(), Digits())

small = prune_kit.load(build(), best.best_model_path)
Trainer(devices=1, logger=False).test(small, Digits())
