"""Timing a call, and comparing two timings."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

Clock = Callable[[], float]  # each call times the model afresh

CALLS, LONG_SECONDS = 3, 0.005
STALL_SECONDS = 0.04  # a busy machine seldom keeps a process waiting for longer
FEWEST_ROUNDS, MOST_ROUNDS = 3, 80
PRECISION, ROUGH_PRECISION = 0.005, 0.04
PATIENCE_SECONDS = 15.0


class Comparison(NamedTuple):
    speedup: float
    dense_seconds: float


def compare(dense: Clock, narrow: Clock, precise: Callable[[float], bool], effort: float = 1.0) -> Comparison:
    """Time two models in turns, since a machine's speed drifts. A `precise` speed-up gets more rounds.

    On a noisy machine the timings never settle, and `effort` scales how long that is waited for.
    """
    start, rounds = time.monotonic(), []
    while True:
        rounds.append((dense(), narrow()))
        ratios = np.array([wide / slim for wide, slim in rounds])
        speedup = float(np.median(ratios))
        error = np.std(np.clip(ratios / speedup, 0.8, 1.25)) / np.sqrt(len(rounds))
        settled = len(rounds) >= 2 * FEWEST_ROUNDS and error <= PRECISION
        tired = len(rounds) >= effort * MOST_ROUNDS or time.monotonic() - start > effort * PATIENCE_SECONDS
        will_do = error <= ROUGH_PRECISION and not precise(speedup)  # a burst of other work can spoil two of three
        if len(rounds) >= FEWEST_ROUNDS and (settled or tired or will_do or np.ptp(ratios) == 0):
            return Comparison(speedup, median(wide for wide, _ in rounds))


def clock_of(call: Callable[[], object], device: torch.device) -> Clock:
    """A function that times `call`, which is warmed up first."""
    call()

    def seconds() -> float:
        first = wall_seconds(call, device)
        # The other model has had the caches, which only a short call notices.
        return first if first > LONG_SECONDS else median(wall_seconds(call, device) for _ in range(CALLS))

    def least_seconds() -> float:
        return min(wall_seconds(call, device) for _ in range(1 + CALLS))

    # A shared core stalls a short call for many times its own length, and may do so in step with the rounds.
    is_short = device.type == "cpu" and wall_seconds(call, device) < STALL_SECONDS and least_seconds() <= LONG_SECONDS
    return least_seconds if is_short else seconds


def wall_seconds(call: Callable[[], object], device: torch.device) -> float:
    """From the call until the device is idle."""
    synchronize = partial(torch.accelerator.synchronize, device) if device.type != "cpu" else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start
