"""Small models, and a device whose time is a formula."""

import math
import random

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd


class FakeDevice:
    """Pads widths to whole tiles, pays for MACs and for bytes, and takes no less than the host's `floor`."""

    def __init__(self, tile=1, floor=0.0, fixed=0.0, noise=0.0, depthwise_cost=8.0, seed=0):
        self.tile, self.floor, self.fixed, self.noise = tile, floor, fixed, noise
        self.depthwise_cost, self.random, self.calls = depthwise_cost, random.Random(seed), 0

    def padded(self, width):
        return math.ceil(width / self.tile) * self.tile

    def layer(self, weight, groups, output):
        pixels, taps = output.numel() // weight.shape[0], math.prod(weight.shape[2:])
        inputs = self.padded(weight.shape[1]) if groups == 1 else self.depthwise_cost * weight.shape[1]
        return 1e-9 * pixels * self.padded(weight.shape[0]) * (taps * inputs + 40)

    def exact(self, model, *args, **kwargs):
        seconds = []
        hooks = [
            module.register_forward_hook(
                lambda module, _, output: seconds.append(
                    self.layer(module.weight, getattr(module, "groups", 1), output)
                )
            )
            for module in model.modules()
            if isinstance(module, _ConvNd | nn.Linear)
        ]
        with torch.no_grad():
            model(*args, **kwargs)
        for hook in hooks:
            hook.remove()
        return max(self.floor, self.fixed + sum(seconds))

    def __call__(self, model, *args, **kwargs):
        self.calls += 1
        return self.exact(model, *args, **kwargs) * self.random.lognormvariate(0, self.noise)


def block(inputs, outputs, size=3, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Mixed(nn.Module):
    """Dense, pointwise, depthwise and grouped convs, with a residual add and a concat."""

    def __init__(self):
        super().__init__()
        self.stem = block(3, 128)
        self.inverted = nn.Sequential(block(128, 256, 1), block(256, 256, groups=256), block(256, 128, 1))
        self.left = block(128, 128, stride=2)
        self.right = nn.Sequential(block(128, 128, 1, stride=2), block(128, 128, groups=32))
        self.late = block(256, 256, 1, stride=2)
        self.head = nn.Linear(256, 10)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.inverted(x)
        return self.head(self.late(torch.cat([self.left(x), self.right(x)], 1)).mean((2, 3)))


def mixed():
    return Mixed().eval(), torch.randn(1, 3, 4, 4)


def mlp():
    layers = [nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(256, 8)).eval(), torch.randn(2, 32)


def conv1d():
    layers = [nn.Conv1d(2, 192, 5), nn.ReLU(), nn.Conv1d(192, 128, 3), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(128 * 4, 96), nn.ReLU(), nn.Linear(96, 3)).eval(), torch.randn(1, 2, 10)


def conv3d():
    layers = [nn.Conv3d(1, 128, 1), nn.ReLU(), nn.ConvTranspose3d(128, 128, 2), nn.ReLU(), nn.Conv3d(128, 192, 1)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Conv3d(192, 2, 1)).eval(), torch.randn(1, 1, 2, 2, 2)


class Feedforward(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(16), nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16))

    def forward(self, x):
        x = x + nn.functional.scaled_dot_product_attention(x, x, x)
        return x + super().forward(x)


def transformer():
    return nn.Sequential(Feedforward(), Feedforward()).eval(), torch.randn(1, 5, 16)
