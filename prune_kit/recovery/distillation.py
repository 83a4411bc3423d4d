"""A short training of the pruned model to give the dense model's outputs. It needs no labels."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm.auto import tqdm

from prune_kit.model.errors import first_line
from prune_kit.model.modes import sandbox
from prune_kit.model.naming import is_within, named_tensors
from prune_kit.ops.masking import MaskApplier
from prune_kit.recovery.augmentation import augmented
from prune_kit.recovery.batches import Batches
from prune_kit.recovery.budget import batch_size
from prune_kit.recovery.drift import Judge, comparable, squared_error
from prune_kit.recovery.features import paired_features, with_features
from prune_kit.recovery.head import starved_head
from prune_kit.recovery.reading import mapped
from prune_kit.surgery.plan import Plan

# Each tensor's rate, over its RMS. A large pretrained model forgets at more than the lowest, and a small one hardly
# moves there, so short trials climb from it for as long as that helps. Matching features allows one rung more.
LOWEST_RATE, RUNG, RUNGS = 0.0003, 3.0, 5
TRIAL_SHARE, FEWEST_TRIAL_STEPS, TRIAL_NOISE = 0.1, 5, 1.02
TRIAL_BOOST = 2.0  # a short run bears a higher rate than a long one
WARM_UP, CHECKS, FEATURE_WEIGHT = 0.05, 5, 5.0
HASTE = 10.0
SHARES_KEPT = (0.7, 0.4)  # of what the training has changed


class Distillation:
    """Trains `student` in place, in eval mode, and leaves it in the state that was best on the held-out batches.

    The `hasty` tensors have much to unlearn, and get a higher rate.
    """

    def __init__(
        self,
        batches: Batches,
        student: nn.Module,
        masks: Sequence[tuple[str, Tensor]],
        frozen: Collection[str],
        hasty: Collection[str],
        judge: Judge,
    ) -> None:
        self._batches, self._student, self._judge = batches, student, judge
        tensors, frozen = named_tensors(student), {*frozen, *starved_head(batches)}
        still = {id(tensor) for name, tensor in tensors.items() if name in frozen or is_within(name, batches.outside)}
        self._weights = [one for one in student.parameters() if one.is_floating_point() and id(one) not in still]
        fast = {id(tensors[name]) for name in hasty if name in tensors}
        self._factors = [HASTE if id(one) in fast else 1.0 for one in self._weights]
        masked = [(tensors[name], mask) for name, mask in masks if name in tensors]
        self._zero = MaskApplier(*zip(*masked)) if masked else lambda: None
        self._start = self._best = self._state()
        self._lowest = math.inf

    def run(self, steps: int, *, tune: bool) -> None:
        if not (self._batches.held_out and self._weights and 0 < self._judged() < math.inf):
            return
        self._features = paired_features(self._batches, self._student)
        rates = [LOWEST_RATE * RUNG**rung for rung in range(bool(self._features), RUNGS)]
        try:
            if tune:
                self._train(steps, self._best_rate(rates, int(TRIAL_SHARE * steps)), CHECKS)
            else:
                self._train(steps, rates[0], 1)
            self._step_back()
        except RuntimeError as error:  # a forward that was written for inference alone, or no room for a backward
            warnings.warn(f"The recovery stopped early; recover=0 leaves it out. {first_line(error)}", stacklevel=1)
        self._restore(self._best)
        self._student.requires_grad_(False).zero_grad()

    def _best_rate(self, rates: list[float], steps: int) -> float:
        if steps < FEWEST_TRIAL_STEPS:
            return rates[0]
        best, lowest = rates[0] / RUNG, self._lowest
        for rate in rates:
            loss = self._train(steps, TRIAL_BOOST * rate, 1)
            if not loss < TRIAL_NOISE * lowest:
                break
            if loss < lowest or rate == rates[0]:
                best, lowest = rate, min(loss, lowest)
        return best

    def _step_back(self) -> None:
        """Part of the way back to the start, a model has often forgotten less of what the data does not show."""
        trained = self._state()
        for share in SHARES_KEPT:
            self._restore([start.lerp(end, share) for start, end in zip(self._start, trained)])
            self._judged()

    def _state(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self._weights]

    def _restore(self, state: list[Tensor]) -> None:
        for weight, values in zip(self._weights, state):
            weight.detach().copy_(values)

    def _judged(self) -> float:
        loss = drift.loss if (drift := self._judge(self._student)) else math.inf
        if loss < self._lowest:
            self._best, self._lowest = self._state(), loss
        return loss

    def _train(self, steps: int, rate: float, checks: int) -> float:
        """From the starting weights. Returns the held-out loss at the end."""
        self._restore(self._start)
        generator, optimizer = torch.Generator().manual_seed(0), _optimizer(self._weights, rate, self._factors)
        warm, judged = max(1.0, WARM_UP * steps), math.inf
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / warm, 1 - step / steps))
        for weight in self._weights:
            weight.requires_grad_(True)
        for step in tqdm(range(steps), desc="Recovering", unit="step", leave=False, delay=2, disable=None):
            if not (loss := self._loss(generator)).requires_grad:
                break
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            self._zero()
            if (step + 1) * checks // steps > step * checks // steps:
                judged = self._judged()
        return judged

    def _loss(self, generator: torch.Generator) -> Tensor:
        batches, device = self._batches, self._batches.device
        call = mapped(batches.draw(batch_size(batches), generator), lambda one: augmented(one.to(device), generator))
        mixed = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        # Inside another autocast block, the cache would hold on to the first step's weights.
        with sandbox(device), torch.autocast(device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            wanted, wanted_features = with_features(batches.reference, call, self._features)
            with torch.enable_grad():
                output, features = with_features(self._student, call, self._features)
                terms = [squared_error(*pair) for pair in comparable(batches, output, wanted)]
                for name, theirs in wanted_features.items():
                    error = _SquaredDistance.apply(features.pop(name), theirs)
                    terms.append(FEATURE_WEIGHT / len(wanted_features) * error / theirs.var().float().clamp_min(1e-12))
                return torch.stack(terms).sum()


class _SquaredDistance(torch.autograd.Function):
    """The mean squared error in the tensors' own precision. Autocast's keeps float32 copies of the largest tensors."""

    @staticmethod
    def forward(context: Any, ours: Tensor, theirs: Tensor) -> Tensor:
        context.save_for_backward(errors := ours - theirs)
        with torch.autocast(ours.device.type, enabled=False):
            return torch.linalg.vector_norm(errors, dtype=torch.float32).square() / errors.numel()

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        (errors,) = context.saved_tensors
        return errors * (2 * slope / errors.numel()), None


def image_readers(batches: Batches, resizing: Plan) -> list[str]:
    """The tensors whose meaning a resize changes: the first layer's, and the tables of positions."""
    if not resizing.edits:
        return []
    first = next((step.stored for step in batches.tape.steps if step.stored and step.name in ("conv2d", "linear")), [])
    return [*first, *resizing.tensor_edits]


def _optimizer(weights: list[nn.Parameter], rate: float, factors: list[float]) -> Optimizer:
    """Each tensor's rate follows its size. Rounding that to a power of 2 leaves few groups, so few launches."""
    sizes = torch.stack([weight.detach().square().mean().sqrt() for weight in weights]).clamp_min(1e-3)
    sizes *= sizes.new_tensor(factors)
    groups = defaultdict(list)
    for weight, power in zip(weights, sizes.log2().round().tolist()):
        groups[power].append(weight)
    settings = [{"params": members, "lr": rate * 2**power} for power, members in groups.items()]
    return torch.optim.Adam(settings, betas=(0.9, 0.99), fused=weights[0].is_cuda or None)
