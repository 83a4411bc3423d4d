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
from prune_kit.compat.pytorch import tree_leaves
from prune_kit.model.copying import map_tensors, plain_copy
from prune_kit.model.example import Example
from prune_kit.model.modes import enter_training, full_precision
from prune_kit.model.nested import Array, instances_in, parts_of

WANTED_SAMPLES, MOST_BYTES = 2048, 2**30  # the batches wait on the device, beside the training
TRAINED = 0.5  # of the loss with mismatched targets
# Over the likeness of random filters. Random networks measured up to 1.06, and pretrained ones around 3 to 5.
LEARNT = 1.1
ROWS_COMPARED = 128


def _size(array: Array | None) -> int:
    return 0 if array is None else math.prod(array.shape)


def _largest(batch: Any) -> Any:
    """The input or the target, wherever a batch keeps its ids and other small things."""
    return max((array for array in instances_in(batch, Array) if array.ndim), key=_size, default=None)


def _samples(trainer: Trainer, batch: Any) -> Array | list[Array]:
    """The largest field of a batch: an array of all samples, or a list with an array for each.

    A list of like arrays may also be views, or inputs and targets. The loader and the other fields tell which.
    """
    sizes = {getattr(loader, "batch_size", None) for loader in tree_leaves(trainer.train_dataloader)}
    if (largest := _largest(batch)) is None:
        return []
    while batch is not largest:
        parts = list(parts_of(batch))
        fields = [_largest(part) for part in parts]
        kinds = {None if field is None else (field.ndim, field.dtype) for field in fields}
        if isinstance(batch, list | tuple) and len(kinds) == 1:
            listed, stacked = ((len(each) in sizes, len(each)) for each in (fields, largest))
            if listed > stacked or (listed == stacked and len(fields) > 2):  # a pair of batches, or three RGB images
                return fields
        batch = next(part for part, field in zip(parts, fields) if field is largest)
        others = [part for part in parts if part is not batch]
        sized = [part for part in others if isinstance(part, list | tuple | Array)]
        sizes |= {len(part) for part in sized if getattr(part, "ndim", None) != 0}
    return largest


def batches_to_refit_on(trainer: Trainer, batch: Any) -> int:
    if not (count := len(_samples(trainer, batch))):
        return 1
    fitting = MOST_BYTES // max(sum(array.nbytes for array in instances_in(batch, Array)), 1)
    return max(int(min(math.ceil(WANTED_SAMPLES / count), fitting, trainer.num_training_batches)), 1)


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
    """Whether the model is trained: its loss is then much higher when inputs and targets are mismatched."""
    samples = _samples(trainer, batch)
    copy = plain_copy(trainer.lightning_module)
    enter_training(copy)

    def loss(shift: int) -> float:
        order = [place - shift for place in range(len(samples))]
        if isinstance(samples, list):
            moved = {id(sample): samples[place] for sample, place in zip(samples, order)}
        else:
            moved = {id(samples): samples[order]}
        shifted = map_tensors(lambda array: moved.get(id(array), array), batch, Array)
        returned, *manual = Example((shifted,), call=Step(trainer, "", [moment])).run(copy)
        return float(sum(manual) if manual else returned["loss"] if isinstance(returned, Mapping) else returned)

    try:
        return 0 <= loss(0) < TRAINED * loss(1)
    except Exception:  # the user's step can raise anything, or give no loss
        return False
