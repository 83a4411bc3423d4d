"""Keeping masks applied during a ResNet-50 training step at batch 32, against torch.nn.utils.prune's hooks."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import prune

from benchmarks.catalogue import Row, compare, device_times, wall_times
from prune_kit import Pruner

NEEDS_GPU = True
DENSE = "no masks"


def training_step(model: nn.Module, pruner: Pruner | None = None) -> Callable[[], None]:
    images = torch.randn(32, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (32,), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    if pruner:
        pruner.attach(optimizer)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


def run() -> Iterator[Row]:
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    hooked = copy.deepcopy(model)
    for layer in hooked.modules():
        if isinstance(layer, nn.Conv2d):
            prune.custom_from_mask(layer, "weight", torch.rand_like(layer.weight) < 0.5)
    steps = {DENSE: training_step(model), "torch.nn.utils.prune": training_step(hooked)}
    appliers = {}
    for granularity in ("channel", "kernel", "weight"):
        name, masked = f"Pruner, {granularity} masks", copy.deepcopy(model)
        pruner = Pruner(masked, torch.randn(1, 3, 224, 224), granularity=granularity, sparsity=0.5)
        pruner.step(1.0)
        steps[name] = training_step(masked, pruner)
        appliers[name] = partial(pruner._engine.apply_masks, torch.optim.SGD(masked.parameters()))
    step_times = wall_times(steps, rounds=15, calls=4)
    yield from compare("the whole step", step_times)

    # Steps vary by more than the masks cost, so the masks are also timed alone. That is an upper bound: in a step,
    # their host time and device time overlap with other work.
    step_us = float(np.median(step_times[DENSE]))
    for problem, clock in (("alone, wall time", wall_times), ("alone, device time", device_times)):
        for row in compare(problem, clock(appliers)):
            yield row | {"percent_of_step": 100 * row["median_us"] / step_us}
