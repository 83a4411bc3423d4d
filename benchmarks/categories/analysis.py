"""Building a Pruner on the CPU (trace, groups, rehearsed shrink), for ResNet-50 and for ten times its depth."""

from collections.abc import Iterator
from functools import partial

import torch
from torchvision.models.resnet import Bottleneck, ResNet

from benchmarks.catalogue import Row, compare, wall_times
from benchmarks.peer import peer_pruner
from prune_kit import Pruner

NEEDS_GPU = False
OURS = "Pruner"


def run() -> Iterator[Row]:
    image = torch.randn(1, 3, 224, 224)
    for depth in (1, 10):
        model = ResNet(Bottleneck, [depth * blocks for blocks in (3, 4, 6, 3)])
        torch.optim.swa_utils.update_bn([image], model)  # or the deep one's activations overflow
        strategies = {OURS: partial(Pruner, model, image, keep_macs=0.5)}
        if depth == 1:
            strategies["Torch-Pruning, which rehearses nothing"] = partial(peer_pruner, model, image, 0.3)
        yield from compare(f"{depth}× ResNet-50's blocks", wall_times(strategies, rounds=1, calls=3), ours=OURS)
