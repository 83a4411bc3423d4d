"""How far a pruned model's outputs lie from the dense model's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prune_kit.model.example import Example
from prune_kit.model.modes import full_precision
from prune_kit.model.nested import tensors_in
from prune_kit.recovery.batches import Batches, blaming_the_batch
from prune_kit.recovery.reading import samples_in

# For class scores. Their mean changes no prediction, and the few likely classes hardly show in a squared error.
MEAN_WEIGHT, SQUARED_WEIGHT, TEMPERATURE = 0.03, 0.1, 2.0


@dataclass(frozen=True)
class Drift:
    """`agreement` is the share of samples with the same top class, where the first output looks like class scores."""

    loss: float
    relative_error: float
    agreement: float | None
    samples: int
    held_out: bool


def is_scores(output: Tensor) -> bool:
    return output.ndim == 2 and output.shape[1] > 1


def finite_parts(ours: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """In float32, with zeros for what the dense model masks out as infinite."""
    return ours.float().where(wanted.isfinite(), 0), wanted.float().nan_to_num(0, 0, 0)


def comparable(batches: Batches, ours: Any, theirs: Any) -> list[tuple[Tensor, Tensor]]:
    """The finite parts of the outputs that pair up. A detector's boxes don't."""
    if batches.pool is None and batches.tape.selects:
        return []
    return [
        finite_parts(one, other)
        for one, other in zip(tensors_in(ours), tensors_in(theirs))
        if one.shape == other.shape and one.is_floating_point() and one.numel()
    ]


def spread(wanted: Tensor) -> Tensor:
    """The variance, or for what hardly varies, such as a single number, a share of its square."""
    variance = wanted.var(1, correction=0).mean() if is_scores(wanted) else wanted.var(correction=0)
    return torch.maximum(variance, 1e-3 * wanted.square().mean()) + 1e-12


def squared_error(ours: Tensor, wanted: Tensor) -> Tensor:
    """Relative to the spread of what is wanted."""
    errors = ours - wanted
    if not is_scores(wanted):
        return errors.square().mean() / spread(wanted)
    return (errors.var(1, correction=0) + MEAN_WEIGHT * errors.mean(1).square()).mean() / spread(wanted)


def distance(ours: Tensor, wanted: Tensor) -> Tensor:
    if not is_scores(wanted):
        return squared_error(ours, wanted)
    logs, wanted_logs = ((scores / TEMPERATURE).log_softmax(1) for scores in (ours, wanted))
    divergence = F.kl_div(logs, wanted_logs, reduction="batchmean", log_target=True).clamp_min(0)  # rounding
    return SQUARED_WEIGHT * squared_error(ours, wanted) + TEMPERATURE**2 * divergence


def random_direction(wanted: Tensor, generator: torch.Generator) -> Tensor:
    """For a small change of the output, the square of its product with this is on average its `distance`, summed."""
    noise, more = torch.randn(2, *wanted.shape, generator=generator).to(wanted.device)
    direction = noise * (len(wanted) / wanted.numel() / spread(wanted)).sqrt() if wanted.ndim else noise
    if not is_scores(wanted):
        return direction
    chances = (wanted / TEMPERATURE).softmax(1)
    more *= (chances / 2).sqrt()
    direction -= (1 - MEAN_WEIGHT**0.5) * direction.mean(1, keepdim=True)
    return SQUARED_WEIGHT**0.5 * direction + more - chances * more.sum(1, keepdim=True)


class Judge:
    """Compares models with the dense one on some calls: by default, all that are held out."""

    def __init__(self, batches: Batches, calls: list[Example] | None = None, *, tf32: bool = False) -> None:
        self._batches, self._calls = batches, calls or batches.judging
        self._precision = partial(full_precision, batches.device, tf32=tf32)
        with blaming_the_batch(), self._precision():
            self._wanted = [call.run(batches.reference) for call in self._calls]

    def __call__(self, model: nn.Module) -> Drift | None:
        """None if no output can be compared."""
        rows, agreeing = [], []
        for call, wanted in zip(self._calls, self._wanted):
            with self._precision():
                pairs = comparable(self._batches, call.run(model), wanted)
            if pairs:
                loss, error = (float(sum(each(*pair) for pair in pairs)) for each in (distance, squared_error))
                rows.append((samples_in(call), loss, error / len(pairs)))
                if is_scores(pairs[0][1]):
                    agreeing += (pairs[0][0].argmax(1) == pairs[0][1].argmax(1)).tolist()
        if not rows:
            return None
        counts, losses, errors = np.nan_to_num(np.array(rows).T, nan=math.inf, posinf=math.inf)
        loss, error = (float(np.average(values, weights=counts)) for values in (losses, errors))
        agreement = float(np.mean(agreeing)) if agreeing else None
        return Drift(loss, math.sqrt(error), agreement, int(counts.sum()), bool(self._batches.held_out))
