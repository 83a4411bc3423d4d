"""Whether to refit when nobody said. A trained model does best with one refit, and any other with the ramp."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from prune_kit.callbacks.dry_run import training_step
from prune_kit.compat.pytorch import tree_map_only
from prune_kit.model.copying import plain_copy
from prune_kit.model.example import Example
from prune_kit.model.modes import enter_training
from prune_kit.model.nested import tensors_in
from prune_kit.recovery.batches import MOST_BYTES_ON_DEVICE

FEWEST_SAMPLES, WANTED_SAMPLES = 512, 2048
SHARE_OF_RUN = 0.25
TRAINED = 0.5  # of the loss with mismatched targets


def default_batches(trainer: Trainer, layers: int, batch: Any) -> int:
    """How many batches to refit on, or 0 for the ramp."""
    inputs = next(tensors_in(batch), None)
    if inputs is None or not inputs.ndim or trainer.num_training_batches == math.inf:
        return 0
    run = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
    # For each layer, a refit spends about a training step on each batch.
    affordable = min(SHARE_OF_RUN * run / layers, MOST_BYTES_ON_DEVICE / max(inputs.nbytes, 1))
    count = math.floor(min(affordable, trainer.num_training_batches, math.ceil(WANTED_SAMPLES / max(len(inputs), 1))))
    return count if count * len(inputs) >= FEWEST_SAMPLES and _has_learnt(trainer, batch, inputs) else 0


def _has_learnt(trainer: Trainer, batch: Any, inputs: Tensor) -> bool:
    """A model that knows its task has a much higher loss when each input meets another's target."""
    mismatched = tree_map_only(Tensor, lambda tensor: tensor.roll(1, 0) if tensor is inputs else tensor, batch)
    copy = plain_copy(trainer.lightning_module)
    enter_training(copy)

    def loss(samples: Any) -> float:
        returned, *manual = Example((samples,), call=lambda module, one: training_step(module, trainer, one)).run(copy)
        return float(sum(manual) if manual else returned["loss"] if isinstance(returned, Mapping) else returned)

    try:
        return 0 <= loss(batch) < TRAINED * loss(mismatched)
    except Exception:  # the user's step can raise anything, or give no loss
        return False
