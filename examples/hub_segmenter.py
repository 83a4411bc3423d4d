"""Shrink a pretrained segmenter on photos that have no masks.

Usage: python examples/hub_segmenter.py MODEL FOLDER, such as nvidia/segformer-b0-finetuned-ade-512-512 photos.
"""

import sys

from transformers import AutoModelForSemanticSegmentation

import prune_kit
from prune_kit.recipes import ImageFolder

if len(sys.argv) != 3:
    sys.exit(__doc__)
name, folder = sys.argv[1:]
model = AutoModelForSemanticSegmentation.from_pretrained(name)
photos = ImageFolder(root=folder, classes=(), preprocessing=name, batch_size=8, num_workers=0)
photos.setup("fit")
loader = photos.calibration_dataloader()
images, _ = next(iter(loader))

# This prints the mIoU against the dense model's masks.
small = prune_kit.prune(model, images[:1], loader, keep_macs=0.6, dimensions="all")
prune_kit.save(small, "segmenter.pt")
