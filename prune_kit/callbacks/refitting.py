"""The default method. Weights that have learnt something are cut once, with a refit, when they know the task.

Random weights have nothing that a refit could keep, and measured best on the ramp.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import Tensor

from prune_kit.callbacks.dry_run import Moment, Step
from prune_kit.model.copying import map_tensors, plain_copy
from prune_kit.model.example import Example
from prune_kit.model.modes import enter_training, full_precision
from prune_kit.model.nested import tensors_in
from prune_kit.recovery.batches import MOST_BYTES_ON_DEVICE

WANTED_SAMPLES = 2048
TRAINED = 0.5  # of the loss with mismatched targets
# Over the likeness of random filters. Random networks measured up to 1.06, and pretrained ones around 3 to 5.
LEARNT = 1.1
ROWS_COMPARED = 128


def _largest(batch: Any) -> Tensor | None:
    """The input or the target, wherever a batch keeps its ids and other small things."""
    return max((tensor for tensor in tensors_in(batch) if tensor.ndim), key=torch.numel, default=None)


def batches_to_refit_on(trainer: Trainer, batch: Any) -> int:
    if (inputs := _largest(batch)) is None or not inputs.numel():
        return 1
    fitting = MOST_BYTES_ON_DEVICE // sum(tensor.nbytes for tensor in tensors_in(batch))
    return max(int(min(math.ceil(WANTED_SAMPLES / len(inputs)), fitting, trainer.num_training_batches)), 1)


@torch.no_grad()
def have_learnt(weights: Iterable[Tensor]) -> bool:
    """Whether most layers' filters resemble each other more than random ones, whose squared cosine is 1 / length."""
    votes = []
    for weight in weights:
        rows = weight[:ROWS_COMPARED].flatten(1).float()
        rows = F.normalize(rows[rows.any(1)])
        if (pairs := len(rows) * (len(rows) - 1)) and rows.shape[1] > 1:
            with full_precision(rows.device):
                likeness = float((rows @ rows.T).square().sum() - len(rows)) / pairs * rows.shape[1]
            noise = 2 / math.sqrt(pairs)  # the standard deviation for random filters
            votes.append(likeness > max(LEARNT, 1 + 3 * noise))
    return sum(votes) > len(votes) / 2


def knows_its_task(trainer: Trainer, batch: Any, moment: Moment) -> bool:
    """Such a model has a much higher loss when each input meets another's target."""
    largest = _largest(batch)
    copy = plain_copy(trainer.lightning_module)
    enter_training(copy)

    def loss(shift: int) -> float:
        samples = map_tensors(lambda tensor: tensor.roll(shift, 0) if tensor is largest else tensor.clone(), batch)
        returned, *manual = Example((samples,), call=Step(trainer, "", [moment])).run(copy)
        return float(sum(manual) if manual else returned["loss"] if isinstance(returned, Mapping) else returned)

    try:
        return 0 <= loss(0) < TRAINED * loss(1)
    except Exception:  # the user's step can raise anything, or give no loss
        return False
