"""Keeping masks applied during a ResNet-50 training step at batch 32, against torch.nn.utils.prune's hooks."""

import copy
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.nn.utils import prune

from benchmarks.catalogue import Row, compare, device_times, wall_times
from prune_kit.ops import MaskApplier

NEEDS_GPU = True
DENSE = "no masks"


def convs(model: nn.Module) -> list[nn.Conv2d]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d)]


def half_kept(*shape: int) -> Tensor:
    return torch.rand(shape, device="cuda") < 0.5


def applier(model: nn.Module, granularity: str) -> MaskApplier:
    weights = [conv.weight for conv in convs(model)]
    if granularity == "weight":
        return MaskApplier(weights, [torch.rand_like(weight) < 0.5 for weight in weights])
    if granularity == "kernel":
        return MaskApplier(weights, [half_kept(*weight.shape[:2], 1, 1) for weight in weights])
    norms = [p for module in model.modules() if isinstance(module, nn.BatchNorm2d) for p in module.parameters()]
    rows = [half_kept(weight.shape[0], 1, 1, 1) for weight in weights]
    columns = [half_kept(1, weight.shape[1], 1, 1) for weight in weights]
    return MaskApplier(weights + weights + norms, rows + columns + [half_kept(len(p)) for p in norms])


def training_step(model: nn.Module, after_step: Callable[[], None] | None = None) -> Callable[[], None]:
    images = torch.randn(32, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (32,), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    if after_step:
        optimizer.register_step_post_hook(lambda *_: after_step())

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
    for conv in convs(hooked):
        prune.custom_from_mask(conv, "weight", torch.rand_like(conv.weight) < 0.5)
    steps = {DENSE: training_step(model), "torch.nn.utils.prune": training_step(hooked)}
    appliers = {}
    for granularity in ("channel", "kernel", "weight"):
        name, masked = f"MaskApplier, {granularity} masks", copy.deepcopy(model)
        appliers[name] = applier(masked, granularity)
        steps[name] = training_step(masked, appliers[name])
    step_times = wall_times(steps, rounds=15, calls=4)
    yield from compare("the whole step", step_times)

    # Steps vary by more than the masks cost, so the masks are also timed alone. That is an upper bound: in a step,
    # their host time and device time overlap with other work.
    step_us = float(np.median(step_times[DENSE]))
    for problem, clock in (("alone, wall time", wall_times), ("alone, device time", device_times)):
        for row in compare(problem, clock(appliers)):
            yield row | {"percent_of_step": 100 * row["median_us"] / step_us}
