"""Prune a trained U-Net in one shot, with no labels. Its skip connections need no special handling."""

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.functional.classification import binary_jaccard_index

import prune_kit

STEPS = 40


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.middle = block(1, 16), block(16, 32), block(32, 64)
        self.up2, self.merge2 = nn.ConvTranspose2d(64, 32, 2, stride=2), block(64, 32)
        self.up1, self.merge1 = nn.ConvTranspose2d(32, 16, 2, stride=2), block(32, 16)
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self, images):
        fine = self.down1(images)
        coarse = self.down2(F.max_pool2d(fine, 2))
        features = self.middle(F.max_pool2d(coarse, 2))
        features = self.merge2(torch.cat([self.up2(features), coarse], 1))
        return self.head(self.merge1(torch.cat([self.up1(features), fine], 1)))


def blobs(count):
    """Noisy pictures of smooth random shapes, and their masks."""
    masks = (F.interpolate(torch.randn(count, 1, 3, 3), 16, mode="bicubic") > 0).float()
    return masks + 0.5 * torch.randn_like(masks), masks


torch.manual_seed(0)
model = UNet()
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for _ in range(STEPS):
    images, masks = blobs(8)
    optimizer.zero_grad()
    F.binary_cross_entropy_with_logits(model(images), masks).backward()
    optimizer.step()
model.eval()

# recover is the number of steps in which the small model learns from the dense one's outputs.
small = prune_kit.prune(model, images[:1], calibration=blobs(64)[0], keep_macs=0.4, recover=10)

images, masks = blobs(64)
before, after = (binary_jaccard_index(each(images) > 0, masks).item() for each in (model, small))
print(f"IoU {before:.3f} before, {after:.3f} after")
prune_kit.save(small, "unet.pt")
