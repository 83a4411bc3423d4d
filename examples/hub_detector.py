"""Shrink a pretrained detector on photos that have no boxes.

Usage: python examples/hub_detector.py MODEL FOLDER, such as facebook/detr-resnet-50 photos.
"""

import sys

from transformers import AutoModelForObjectDetection

import prune_kit
from prune_kit.recipes import ImageFolder

if len(sys.argv) != 3:
    sys.exit(__doc__)
name, folder = sys.argv[1:]
model = AutoModelForObjectDetection.from_pretrained(name)
photos = ImageFolder(root=folder, classes=(), preprocessing=name, batch_size=4, num_workers=0)
photos.setup("fit")
loader = photos.calibration_dataloader()
images, _ = next(iter(loader))

# This prints the mAP against the dense model's boxes. The processor's post-processing serves the small model too.
small = prune_kit.prune(model, images[:1], loader, keep_macs=0.8, dimensions="all")
prune_kit.save(small, "detector.pt")
