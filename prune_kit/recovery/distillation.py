"""Trains the pruned model to give the dense model's outputs. It needs no labels."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Sequence
from itertools import islice

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.budget import Schedule
from prune_kit.calibration.judge import Judge
from prune_kit.calibration.stream import TrainingData
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.modes import sandbox
from prune_kit.model.naming import named_tensors
from prune_kit.model.samples import mapped
from prune_kit.ops.masking import MaskApplier
from prune_kit.recovery.captured import CapturedStep
from prune_kit.recovery.features import Features
from prune_kit.recovery.optimizer import Optimizer
from prune_kit.recovery.teacher import Teacher
from prune_kit.tasks.augmentation import augmented, has_pictures

# Each tensor's learning rate, over its RMS, where layers have 1,024 inputs. Adam moves a layer's output by the root of
# that number, so the rate falls with it. Short trials then go up or down by a factor, for as long as that helps.
FIRST_RATE, RATE_FACTOR, MOST_TRIALS = 0.001, 3.0, 4
TRIAL_FRACTION, SHORTEST_TRIAL = 0.04, 25  # in a shorter one, the noise of Adam's first steps hides all else
LEAST_GAIN = 0.98  # if no trial brings the held-out loss under this fraction, a long run is not worth its time
CHECKS, FAST_FACTOR = 5, 10.0


def trial_length(steps: int) -> int:
    """0 if the trials would take over half as long as the training."""
    return max(int(TRIAL_FRACTION * steps), SHORTEST_TRIAL) if steps >= 2 * MOST_TRIALS * SHORTEST_TRIAL else 0


class Distillation:
    """Trains `student` in place, in eval mode, and leaves it in the state that was best on the held-out batches.

    `masks` hold its zeros. `fast_tensors` train at ten times the learning rate, because a resize changes their inputs.
    """

    def __init__(
        self,
        batches: Batches,
        data: TrainingData,
        judge: Judge,
        student: nn.Module,
        features: Features,
        masks: Sequence[tuple[str, Tensor]],
        frozen: Collection[str],
        fast_tensors: Collection[str],
    ) -> None:
        self._batches, self._student, self._judge = batches, student, judge
        tensors = named_tensors(student)
        still, fast = ({id(tensors[name]) for name in names if name in tensors} for names in (frozen, fast_tensors))
        self._weights = [one for one in student.parameters() if one.is_floating_point() and id(one) not in still]
        matrices = [one for one in self._weights if one.ndim > 1]
        inputs = sum(one.numel() for one in matrices) / max(sum(map(len, matrices)), 1)
        batch = min(data.batch_size, 32)  # a smaller one is noisier
        self._first_rate = FIRST_RATE * (1024 / max(inputs, 1) * batch / 32) ** 0.5
        self._factors = [FAST_FACTOR if id(one) in fast else 1.0 for one in self._weights]
        self._masked = [(tensors[name], mask) for name, mask in masks if name in tensors]
        self._zero = MaskApplier(*zip(*self._masked)) if self._masked else lambda: None
        self._teacher, self._stream = Teacher(batches, features), data.stream()
        self._generator = torch.Generator().manual_seed(0)
        self._channels_last = batches.device.type == "cuda" and _takes_channels_last(batches, student)
        self._best = self._state()
        self._lowest = math.inf

    def run(self, schedule: Schedule, *, briefly: bool) -> None:
        """Also after Ctrl-C, the student is left in its best state."""
        try:
            if self._weights and 0 < self._judged() < math.inf:
                self._prepare(schedule.uses_muon)
                self._run(schedule, briefly)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # a forward that was written for inference alone
            warnings.warn(f"The recovery stopped early; recover=0 leaves it out. {first_line(error)}", stacklevel=1)
        finally:
            self._restore(self._best)
            self._student.requires_grad_(False).zero_grad()

    def _prepare(self, uses_muon: bool) -> None:
        """All trials and the long run share one optimizer, so that a GPU captures the step only once."""
        teacher, student, masked = self._teacher, self._student, self._masked
        dtype = torch.bfloat16 if teacher.is_mixed else torch.float32
        optimizer = Optimizer(self._weights, self._factors, dtype if uses_muon else None)
        for weight in self._weights:
            weight.requires_grad_(True)

        def update(call: Example, number: int | None) -> None:
            if (loss := teacher.loss(student, call, number)) is not None:
                loss.backward()
                for tensor, mask in masked:  # Muon would spread a pruned weight's gradient over the others
                    if tensor.grad is not None:
                        tensor.grad.mul_(mask)
                optimizer.step()

        self._optimizer, self._learn = optimizer, CapturedStep(update, self._batches.device)

    def _run(self, schedule: Schedule, briefly: bool) -> None:
        rate, first, trial_steps = self._first_rate, self._lowest, trial_length(schedule.steps)
        steps = trial_steps if briefly else schedule.steps
        if trial_steps and not briefly:
            rate = self._best_rate(trial_steps, MOST_TRIALS if schedule.seeks_rate else 1)
            if self._lowest > LEAST_GAIN * first:
                return
        self._train(self._best, steps, rate, CHECKS if steps >= CHECKS * SHORTEST_TRIAL else 1)

    def _best_rate(self, steps: int, trials: int) -> float:
        losses: dict[int, float] = {}
        rung, start = 0, self._best
        for _ in range(trials):
            losses[rung] = self._train(start, steps, self._first_rate * RATE_FACTOR**rung, 1)
            best = min(losses, key=losses.__getitem__)
            if not (untried := [other for other in (best + 1, best - 1) if other not in losses]):
                break
            rung = untried[0]
        return self._first_rate * RATE_FACTOR**best

    def _state(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self._weights]

    def _restore(self, state: list[Tensor]) -> None:
        for weight, values in zip(self._weights, state):
            weight.detach().copy_(values)

    def _judged(self) -> float:
        if (loss := self._judge.loss(self._student)) < self._lowest:
            self._best, self._lowest = self._state(), loss
        return loss

    def _train(self, start: list[Tensor], steps: int, rate: float, checks: int) -> float:
        """Returns the held-out loss at the end."""
        self._restore(start)
        self._optimizer.reset()
        losses, warm_up = [math.inf], max(TRIAL_FRACTION * steps, min(SHORTEST_TRIAL, steps / 3), 1)
        bar = tqdm(islice(self._stream, steps), "Recovering", steps, unit="step", leave=False, delay=2, disable=None)
        with sandbox(self._batches.device), bar:
            for step, (number, call) in enumerate(bar):
                self._optimizer.set_rate(rate * min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1)))
                self._learn(*self._view(call, number))
                self._zero()
                if (step + 1) * checks // steps > step * checks // steps:
                    losses.append(self._judged())
                    if len(losses) > 3 and losses[-3] < losses[-2] < losses[-1]:  # it is learning the data by heart
                        break
        return losses[-1]

    def _view(self, call: Example, number: int | None) -> tuple[Example, int | None]:
        call = mapped(call, lambda tensor: tensor.to(self._batches.device))
        if has_pictures(call):
            call, number = augmented(call, self._batches.objective.augmentation, self._generator), None
        return _in_channels_last(call) if self._channels_last else call, number


def _in_channels_last(call: Example) -> Example:
    return mapped(call, lambda one: one.contiguous(memory_format=torch.channels_last) if one.ndim == 4 else one)


def _takes_channels_last(batches: Batches, student: nn.Module) -> bool:
    """Tensor cores run convs much faster in that layout, but a forward that calls `view` may refuse it."""
    try:
        for model in (batches.reference, student):
            _in_channels_last(batches.first).run(model)
    except RuntimeError:
        return False
    return True
