"""A Trainer's step on ResNet-50 (batch 512, bf16-mixed, channels_last), before and after shrink_at_target."""

import time
from collections.abc import Iterator

import torch
import torchvision
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.catalogue import Row, compare
from benchmarks.fashion import fit
from prune_kit.callbacks import PruningCallback

NEEDS_GPU = True
STEPS, WARM_UP = 9, 3


def problem(keep_macs: float) -> list[Row]:
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    images = torch.randn(512, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    batches = torch.utils.data.DataLoader([(images, torch.randint(1000, (512,), device="cuda"))] * STEPS, None)
    ends = []

    def note(*_: object) -> None:
        torch.cuda.synchronize()
        ends.append(1e6 * time.perf_counter())

    pruning = PruningCallback(keep_macs=keep_macs, start_epoch=1, end_epoch=1, shrink_at_target=True, verbose=False)
    fit(model, batches, 2, 1e-3, [pruning, LambdaCallback(on_train_batch_end=note)])
    dense, shrunk = torch.tensor(ends, dtype=torch.float64).view(2, STEPS)[:, WARM_UP:].diff().tolist()
    return compare(f"keep_macs={keep_macs}", {"before": dense, "after": shrunk}, ours="after")


def run() -> Iterator[Row]:
    for keep_macs in (0.5, 0.25):
        yield from problem(keep_macs)
