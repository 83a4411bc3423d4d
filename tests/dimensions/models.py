"""Tiny segmenters, one for each way to enlarge a map, and models that answer in pixels."""

import torch
import torch.nn.functional as F
from torch import nn


def layer(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def smooth(count, height=32, width=None):
    return F.interpolate(torch.randn(count, 3, 3, 3), (height, width or height), mode="bilinear")


def padded(x, skip):
    x = F.interpolate(x, scale_factor=2)
    rows, columns = skip.shape[2] - x.shape[2], skip.shape[3] - x.shape[3]
    return F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])


def to_the_skip(x, skip):
    return F.interpolate(x, size=skip.shape[2:], mode="bilinear")


ENLARGEMENTS = {
    "function": lambda: to_the_skip,
    "padded": lambda: padded,
    "module": lambda: nn.Upsample(scale_factor=2),
    "transposed": lambda: nn.ConvTranspose2d(8, 8, 2, 2),
    "overlapping": lambda: nn.ConvTranspose2d(8, 8, 3, 2, 1, output_padding=1),
    "shuffle": lambda: nn.Sequential(nn.Conv2d(8, 32, 1), nn.PixelShuffle(2)),
}


class Up(nn.Module):
    def __init__(self, enlargement, adds):
        super().__init__()
        self.enlarge, self.layer, self.adds = ENLARGEMENTS[enlargement](), layer(8 if adds else 16, 8), adds

    def forward(self, x, skip):
        x = self.enlarge(x) if isinstance(self.enlarge, nn.Module) else self.enlarge(x, skip)
        return self.layer(x + skip if self.adds else torch.cat([x, skip], dim=1))


class UNet(nn.Module):
    def __init__(self, enlargement="module", adds=False):
        super().__init__()
        self.downs = nn.ModuleList([layer(3, 8), layer(8, 8, 2), layer(8, 8, 2)])
        self.ups, self.head = nn.ModuleList(Up(enlargement, adds) for _ in range(2)), nn.Conv2d(8, 5, 1)

    def encode(self, x):
        x = x.float()
        return [x := down(x) for down in self.downs]

    def decode(self, maps):
        x = maps[-1]
        for up, skip in zip(self.ups, maps[-2::-1]):
            x = up(x, skip)
        return self.head(x)

    def forward(self, x):
        return self.decode(self.encode(x))


class Locator(nn.Module):
    """Finds the brightest spot. `answer` makes the output from its x and y, and the height and width of the image."""

    def __init__(self, answer):
        super().__init__()
        self.first, self.second, self.answer = nn.Conv2d(3, 4, 3, 1, 1), nn.Conv2d(4, 1, 3, 1, 1), answer
        for conv in (self.first, self.second):
            nn.init.constant_(conv.weight, 0.08)

    def forward(self, images):
        heat = self.second(self.first(images))[:, 0]
        heat = (5 * heat).flatten(1).softmax(1).view_as(heat)
        height, width = heat.shape[1:]
        x, y = (heat.sum(1) * torch.arange(width)).sum(1), (heat.sum(2) * torch.arange(height)).sum(1)
        return self.answer(x + 0.5, y + 0.5, height, width)


def spots(count, height=32, width=48):
    x, y = 0.25 + 0.5 * torch.rand(2, count, 1, 1, 1)
    across, down = (torch.arange(width) + 0.5) / width, (torch.arange(height)[:, None] + 0.5) / height
    return torch.exp(-((across - x) ** 2 + (down - y) ** 2) / 0.02).repeat(1, 3, 1, 1)
