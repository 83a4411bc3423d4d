"""How long a run lasts, by all of the Trainer's limits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer

_LIGHTNINGS_MAX_EPOCHS = 1000  # what it sets when no limit is given


def counted_length(trainer: Trainer, unit: str) -> int | None:
    """The length in epochs or in steps that `max_epochs` and `max_steps` give."""
    if unit == "step":
        steps = trainer.estimated_stepping_batches
        return int(steps) if 0 <= steps < math.inf else None
    if trainer.max_epochs != -1:
        return trainer.max_epochs
    if trainer.max_steps == -1 or is_stream(trainer):
        return None
    return math.ceil(trainer.max_steps / steps_per_epoch(trainer))


def is_stream(trainer: Trainer) -> bool:
    return trainer.num_training_batches == math.inf


def steps_per_epoch(trainer: Trainer) -> int:
    """0 during the first epoch of a stream, whose length is not known yet."""
    batches = trainer.num_training_batches
    if is_stream(trainer):
        seen = trainer.fit_loop.epoch_loop.batch_progress
        earlier = seen.total.ready - seen.current.ready
        batches = earlier // trainer.current_epoch if trainer.current_epoch else 0
    return math.ceil(batches / trainer.accumulate_grad_batches)


def time_limits(callbacks: Iterable[Callback]) -> list[Timer]:
    """The trainer's Timer callbacks that end a run. `max_time` adds one."""
    return [each for each in callbacks if isinstance(each, Timer) and each.time_remaining() is not None]


def seconds_trained(trainer: Trainer) -> float:
    """The training time on the Timer's clock, which a resumed run carries on."""
    return next((timer.time_elapsed() for timer in time_limits(trainer.callbacks)), 0.0)  # type: ignore[attr-defined]


def has_other_limit(trainer: Trainer) -> bool:
    """Whether the run has a time limit, or a minimum length and no maximum."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    stops_early = any(isinstance(each, EarlyStopping) for each in callbacks)
    is_open = trainer.max_epochs == -1 or (trainer.max_epochs == _LIGHTNINGS_MAX_EPOCHS and stops_early)
    has_minimum = bool(trainer.min_epochs or trainer.min_steps)
    return bool(time_limits(callbacks)) or (is_open and trainer.max_steps == -1 and has_minimum)


def elapsed_fraction(
    trainer: Trainer, batch_index: int | None = None, origin: tuple[int, int] = (0, 0), origin_seconds: float = 0.0
) -> float:
    """How much of the run since `origin` has passed, by the limits that `counted_length` can't see. 0 if it has none.

    All ranks must call this together, since they go by the first one's clock.
    """
    if batch_index is None:
        batch_index = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    epoch = float(trainer.current_epoch)
    if batch_index and (steps := steps_per_epoch(trainer)):
        epoch += min(batch_index // trainer.accumulate_grad_batches / steps, 1)
    fraction = 0.0
    if has_other_limit(trainer):
        needed = [
            _between(origin[0], epoch, trainer.min_epochs or 0),
            _between(origin[1], trainer.global_step, trainer.min_steps or 0),
        ]
        if timers := time_limits(trainer.callbacks):  # type: ignore[attr-defined]
            now, left = seconds_trained(trainer), min(timer.time_remaining() or 0.0 for timer in timers)
            needed.append(trainer.strategy.broadcast(_between(origin_seconds, now, now + left)))
        fraction = min(needed)  # Lightning stops only when the time is up and both minimums are met
    if _stream_may_end_first(trainer):
        fraction = max(fraction, _between(origin[0], epoch, trainer.max_epochs or 0))
    return fraction


def check_stream(trainer: Trainer) -> None:
    """Refuse a run that may end with its stream's first pass, before anything has shown how long that is."""
    if not is_stream(trainer) or trainer.current_epoch:
        return
    if _stream_may_end_first(trainer) and trainer.max_epochs == 1:
        raise ValueError(
            f"The training data has no length, so it may end before max_steps={trainer.max_steps}, and the cut can't "
            "be placed. Set max_epochs=-1, or give end_step, or give the data a length with limit_train_batches."
        )
    reloads = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
    is_read_once = isinstance(trainer.train_dataloader, Iterator) and not reloads
    if is_read_once and trainer.max_steps == -1 and trainer.max_epochs != 1 and not has_other_limit(trainer):
        raise ValueError(
            "The training data is an iterator with no length, so all epochs after the first are empty, and the cut "
            "can't be placed. Give end_step, or pass data that can be read again, such as a DataLoader."
        )


def _stream_may_end_first(trainer: Trainer) -> bool:
    return is_stream(trainer) and trainer.max_steps != -1 and trainer.max_epochs != -1


def _between(start: float, now: float, end: float) -> float:
    return 1.0 if end <= start else min(max((now - start) / (end - start), 0.0), 1.0)
