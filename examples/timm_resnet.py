"""Shrink a pretrained timm ResNet in one shot, with no labels and no training.

Usage: python examples/timm_resnet.py FOLDER, which holds a few hundred JPEG photos like those the model will see.
It needs `pip install timm`, and downloads the weights on first use.
"""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image

import prune_kit

if len(sys.argv) != 2:
    sys.exit(__doc__)
paths = sorted(path for path in Path(sys.argv[1]).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
if len(paths) < 8:
    sys.exit(f"{sys.argv[1]} holds {len(paths)} JPEG files, which is too few.")

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
chosen = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))[:640]
images = torch.stack([transform(Image.open(paths[index]).convert("RGB")) for index in chosen])
held_out, calibration = images.tensor_split([len(images) // 5])

for label, batches in (("by weight size alone", None), ("refitted on the photos", calibration.split(32))):
    small = prune_kit.prune(model, images[:1], batches, keep_macs=0.7)
    with torch.no_grad():
        same = small(held_out).argmax(1) == model(held_out).argmax(1)
    print(f"{label}: the dense model's answer on {same.float().mean():.0%} of the held-out photos")

prune_kit.save(small, "pruned.pt")
reloaded = prune_kit.load(timm.create_model("resnet18.a1_in1k"), "pruned.pt")
