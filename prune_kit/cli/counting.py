"""How many samples a metric from Lightning's validation or test loop rests on."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from prune_kit.model.example import Example
from prune_kit.model.samples import is_image_list, samples_in
from prune_kit.tasks.drift import FEWEST_SAMPLES


def describe_samples(count: int, kind: str) -> str:
    doubt = " That is too few samples to be sure." * (count < FEWEST_SAMPLES)
    return f"{count} {kind} sample{'s' * (count != 1)}.{doubt}"


class SampleCounter(Callback):
    """`samples` are those of the latest loop on this rank, for each loader."""

    def __init__(self) -> None:
        self.samples: Counter[int] = Counter()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.samples.clear()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.sanity_checking:
            return
        parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else [batch]
        inputs = [part for part in parts if isinstance(part, Tensor) or is_image_list(part)]
        call = Example((batch,) if is_image_list(batch) or not inputs else tuple(inputs))
        self.samples[dataloader_idx] += samples_in(call)

    on_test_start, on_test_batch_start = on_validation_start, on_validation_batch_start


class PrintSamples(SampleCounter):
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        own = torch.tensor(self.samples.total(), device=trainer.strategy.root_device)
        if (count := int(trainer.strategy.reduce(own, reduce_op="sum"))) and trainer.is_global_zero:
            print(f"The metrics are from {describe_samples(count, 'test' if stage == 'test' else 'validation')}")
