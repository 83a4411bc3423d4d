"""How far towards its target a run should be at each step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from lightning.pytorch import Trainer

from prune_kit.callbacks.length import (
    check_stream,
    counted_length,
    elapsed_fraction,
    has_other_limit,
    is_stream,
    steps_per_epoch,
)
from prune_kit.callbacks.record import Record
from prune_kit.options import check_count, check_number

# An early ramp of many small events measured best: see docs/accuracy.md.
DEFAULT_START, DEFAULT_END = Fraction(5, 100), Fraction(30, 100)  # of the run
# Of the run, before the single cut of a model that has yet to learn its task. The dense model learns that faster.
LEARNING = Fraction(45, 100)
EVENTS = 100
EVENTS_WITH_A_REFIT = 8  # each takes seconds

SCHEDULES: dict[str, Callable[[float], float]] = {
    "one_shot": lambda done: 1.0,
    "linear": lambda done: done,
    "cubic": lambda done: 1 - (1 - done) ** 3,  # Zhu and Gupta, 2017
}


@dataclass(frozen=True, kw_only=True)
class Ramp:
    """Progress depends on the trainer's position alone, so a resumed run picks it up exactly, unless a clock ends it.

    `origin` is the epoch and step at which pruning joined the run: defaults are fractions of what was left then.
    """

    start_epoch: int | None
    end_epoch: int | None
    start_step: int | None
    end_step: int | None
    every_n_steps: int | None
    schedule: str | Callable[[float], float] | None

    def __post_init__(self) -> None:
        for unit in ("epoch", "step"):
            start, end = self._given(unit)
            for name, value in ((f"start_{unit}", start), (f"end_{unit}", end)):
                if value is not None:
                    check_count(name, value, 0)
            if start is not None and end is not None and start > end:
                raise ValueError(f"start_{unit}={start} comes after end_{unit}={end}.")
        if self._is_given("epoch") and self._is_given("step"):
            raise ValueError("Give start_epoch and end_epoch, or start_step and end_step, but not a mix of them.")
        if self.every_n_steps is not None:
            check_count("every_n_steps", self.every_n_steps)
        if not callable(self.schedule) and self.schedule not in (*SCHEDULES, None):
            raise ValueError(
                f"schedule must be {', '.join(map(repr, SCHEDULES))} or a function; got {self.schedule!r}."
            )
        values = [self._shape(done / 100, refits=False) for done in range(1, 101)]
        if values != sorted(values):
            raise ValueError("schedule must never fall: pruned weights don't come back.")
        if not math.isclose(values[-1], 1):
            raise ValueError(f"schedule(1.0) must be 1, which is the whole target; got {values[-1]}.")

    @property
    def is_default(self) -> bool:
        return all(value is None for value in vars(self).values())

    def _given(self, unit: str) -> tuple[int | None, int | None]:
        return (self.start_step, self.end_step) if unit == "step" else (self.start_epoch, self.end_epoch)

    def _is_given(self, unit: str) -> bool:
        return self._given(unit) != (None, None)

    def _shape(self, done: float, refits: bool) -> float:
        wants_ramp = (self.end_epoch, self.end_step, self.every_n_steps) != (None, None, None)
        schedule = self.schedule or ("one_shot" if refits and not wants_ramp else "cubic")
        value = (schedule if callable(schedule) else SCHEDULES[schedule])(done)
        check_number(f"schedule({done:g})", value, lambda value: 0 <= value <= 1 + 1e-9, "from 0 to 1")
        return min(float(value), 1.0)

    def _unit(self, trainer: Trainer) -> str:
        if self._is_given("epoch") or self._is_given("step"):
            return "epoch" if self._is_given("epoch") else "step"
        epochs_end_first = trainer.estimated_stepping_batches < trainer.max_steps
        return "epoch" if trainer.max_steps == -1 or epochs_end_first else "step"

    def _has_counted_end(self, trainer: Trainer) -> bool:
        unit = self._unit(trainer)
        return self._given(unit)[1] is not None or counted_length(trainer, unit) is not None

    def _bounds(self, trainer: Trainer, origin: tuple[int, int], waits: bool = False) -> tuple[Fraction, Fraction]:
        unit = self._unit(trainer)
        start, end = self._given(unit)
        first, length = origin[unit == "step"], counted_length(trainer, unit)

        def at(fraction: Fraction, whole: Callable[[Fraction], int] = math.floor) -> Fraction:
            span = (length or end or 0) - first
            if (span == 1 or waits) and unit == "epoch" and not is_stream(trainer):
                steps = max(steps_per_epoch(trainer), 1)
                return first + Fraction(math.floor(fraction * span * steps), steps)
            return first + Fraction(min(whole(fraction * span), max(span - 1, 0)))

        if waits:
            return (at(LEARNING),) * 2
        if end is not None:
            return min(at(DEFAULT_START), Fraction(end)) if start is None else Fraction(start), Fraction(end)
        if start is not None:
            return Fraction(start), max(at(DEFAULT_END, math.ceil), Fraction(start))
        return at(DEFAULT_START), at(DEFAULT_END, math.ceil)

    def check(self, trainer: Trainer) -> None:
        """Refuse a ramp that can't end within the run."""
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        unit = self._unit(trainer)
        if not (self._has_counted_end(trainer) or has_other_limit(trainer)):
            raise ValueError(
                f"The run has no known length in {unit}s. Give end_{unit}, or set max_{unit}s or max_time."
            )
        if self.end_step is None and self.end_epoch is None:
            check_stream(trainer)
        # With several optimizers a run takes more steps than its batches suggest, so only max_steps is certain.
        limit = counted_length(trainer, unit) if unit == "epoch" or len(trainer.optimizers) == 1 else trainer.max_steps
        if unit == "epoch" and trainer.max_epochs == -1:
            return
        for name, value in zip(("start", "end"), self._given(unit)):
            if value is not None and limit is not None and 0 <= limit <= value:
                raise ValueError(
                    f"{name}_{unit}={value} is never reached: the run's last {unit} is {limit - 1}, counting from 0. "
                    f"Lower {name}_{unit}, or raise max_{unit}s."
                )

    def progress(self, trainer: Trainer, record: Record, batch_index: int, *, refits: bool, waits: bool) -> float:
        """The run may end by a count of epochs or steps, or by another limit. The one that is further along decides."""
        assert record.origin is not None
        counted = 0.0
        if self._has_counted_end(trainer):
            counted = self._by_count(trainer, record.origin, batch_index, refits, waits)
        has_started = trainer.current_epoch >= (self.start_epoch or 0) and trainer.global_step >= (self.start_step or 0)
        if (self.end_epoch, self.end_step) != (None, None) or not has_started:
            return counted
        elapsed = elapsed_fraction(trainer, batch_index, record.origin, record.origin_seconds)
        if self.every_n_steps and trainer.global_step % self.every_n_steps and elapsed < DEFAULT_END:
            return counted
        return max(counted, self._by_fraction(elapsed, refits, waits))

    def _by_fraction(self, elapsed: float, refits: bool, waits: bool) -> float:
        start, end = (LEARNING, LEARNING) if waits else (DEFAULT_START, DEFAULT_END)
        if not start <= elapsed < end:
            return float(elapsed >= end)
        events = EVENTS_WITH_A_REFIT if refits else EVENTS
        return self._shape((math.floor((elapsed - start) / (end - start) * (events - 1)) + 1) / events, refits)

    def _by_count(
        self, trainer: Trainer, origin: tuple[int, int], batch_index: int, refits: bool, waits: bool
    ) -> float:
        start, end = self._bounds(trainer, origin, waits)
        events = EVENTS_WITH_A_REFIT if refits else EVENTS
        if self._unit(trainer) == "step":
            position = Fraction(trainer.global_step)
            interval = Fraction(self.every_n_steps or max(1, math.ceil((end - start) / (events - 1))))
        else:
            position, interval = Fraction(trainer.current_epoch), Fraction(1)
            if steps := steps_per_epoch(trainer):
                position += Fraction(min(batch_index // trainer.accumulate_grad_batches, steps - 1), steps)
                if self.every_n_steps:
                    interval = Fraction(self.every_n_steps, steps)
                elif not self._is_given("epoch") and start < end:
                    interval = min(interval, (end - start) / (events - 1))
        if position < start:
            return 0.0
        if position >= end:
            return 1.0
        # The first event, at the start, already prunes.
        return self._shape(float(((position - start) // interval + 1) * interval / (end - start + interval)), refits)
