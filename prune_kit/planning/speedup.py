"""Predict widths for a speed-up, time the real shrunk model, and correct until the target is met."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import nn
from tqdm.auto import tqdm

from prune_kit.graph.groups import Graph
from prune_kit.latency.model import LatencyModel, fit_to_totals
from prune_kit.latency.timer import Timer
from prune_kit.model.example import Example
from prune_kit.options import Options
from prune_kit.planning.allocation import Allocator
from prune_kit.planning.widths import WidthSteps
from prune_kit.runtimes.timing import Clock
from prune_kit.surgery.plan import Plan

# As multiples of the target. Aiming above it leaves room for the noise in someone else's timing.
LOWEST, AIM, HIGHEST = 1.01, 1.03, 1.055
STEADY = 1.002, 1.012, 1.025  # a CUDA graph's time repeats to well under 1%, and the last per cent are dear
STILL_CLOSE = 1.09
FLAT = 0.97  # of the narrowest model's speed: no different from it
# Trials, after which a result that is merely close will do; and after which any that meets the target will.
PATIENT_TRIALS, MOST_TRIALS = 5, 12
PATIENT_BUILDS = 2  # for runtimes that compile or export each model, and for timings that need not be exact
MOST_WAITING_SECONDS = 20.0  # for slow spells of the host to pass, in one plan
# The fraction of each width that a probe keeps, and the alignment that it looks for near there.
PROBES = ((0.87, 8), (0.75, 64), (0.68, 16), (0.58, 1), (0.5, 64), (0.42, 32), (0.33, 8), (0.24, 32), (0.13, 16))
NEAR = 0.07


class Trial(NamedTuple):
    kept: np.ndarray
    speedup: float


def plan_widths(
    model: nn.Module,
    example: Example,
    graph: Graph,
    steps: WidthSteps,
    losses: np.ndarray,
    measured: bool,
    options: Options,
) -> tuple[np.ndarray, float]:
    """The units that each group keeps, and the speed-up that was measured with them."""
    timer = Timer(model, example, graph, options.runtime, options.effort)
    with timer.running():
        search = WidthSearch(timer, graph, steps, options.target[1], Plan(), Trial(graph.sizes, 1.0), steps.minimum)
        if search.floor.speedup < options.target[1]:
            raise too_slow(options, len(graph.protected), search.floor.speedup, timer.dense_seconds)
        return search.run(losses, measured)


class WidthSearch:
    """Closes in on the target from a `slow` trial and a `fast` one. The next lies between them in every group.

    All trials have the edits in `base`, which alone give `start`.
    """

    def __init__(
        self,
        timer: Timer,
        graph: Graph,
        steps: WidthSteps,
        target: float,
        base: Plan,
        start: Trial,
        minimum: np.ndarray,
    ) -> None:
        self._timer, self._graph, self._sizes, self._steps = timer, graph, graph.sizes, steps
        self._target, self._backend, self._base, self._trials = target, timer.backend, base, [start]
        # What is left of the narrowest model's time is the host's launches, and the ops that no width changes.
        self._narrowest, self._waited = self._clock(minimum), 0.0
        self.floor = self._time(minimum, self._narrowest, lambda speedup: speedup < 1.2 * target)
        self._window = STEADY if self._backend.is_steady else (LOWEST, AIM, HIGHEST)
        self._aim = min(self._window[1] * target, (target + self.floor.speedup) / 2)

    def _op_model(self) -> LatencyModel | None:
        probes = probe_widths(self._graph, self._steps)
        if self._backend.runs_here:
            # At another image size, each op's fraction is about the same, and the trials correct the scale.
            return self._timer.per_op(probes).without(self._base.idle)
        # The user's function may time any device, so op timings from this machine say nothing.
        for kept in tqdm(probes[1:], "Timing probes", unit="model", leave=False, disable=None):
            self._time(kept, self._clock(kept), lambda _: False)
        return None

    def run(self, losses: np.ndarray, measured: bool) -> Trial:
        """Search for the widths. The narrowest model, `floor`, must meet the target."""
        self._losses, self._measured, self._per_op = losses, measured, self._op_model()
        target, slow, fast = self._target, self._trials[0], self.floor
        lowest, highest = min(self._window[0] * target, (target + self._aim) / 2), self._window[2] * target
        patience = PATIENT_BUILDS if self._backend.builds_slowly or self._backend.is_rough else PATIENT_TRIALS
        widest = fast  # of those that meet the target
        for count in tqdm(range(1, MOST_TRIALS + 1), f"Trying for {target:g}×", leave=False, disable=None):
            if (kept := self._propose(slow, fast)) is None:
                # One coarse step jumps over the target. Take it, and give the other groups their channels back.
                kept = np.where(slow.kept == fast.kept, self._sizes, fast.kept)
                if np.array_equal(kept, fast.kept) or slow.speedup >= target:
                    break
            narrow = partial(self._outside_slow_spells, self._clock(kept))
            trial = self._time(kept, narrow, lambda speedup: 0.9 < speedup / self._aim < 1.1)
            # Where launch overhead is the limit, a much wider model may be just as fast.
            if lowest <= trial.speedup <= highest and not self._on_floor(trial):
                return trial
            slow, fast = (trial, fast) if trial.speedup < lowest else (slow, trial)
            if not (slow.kept >= fast.kept).all():
                slow = self._trials[0]
            if trial.speedup >= target and trial.kept.sum() > widest.kept.sum():
                widest = trial
            if count >= patience and widest.speedup <= STILL_CLOSE * target and not self._on_floor(widest):
                break
        return widest

    def _on_floor(self, trial: Trial) -> bool:
        return trial.speedup > FLAT * self.floor.speedup

    def _propose(self, slow: Trial, fast: Trial) -> np.ndarray | None:
        widths, speedups = zip(*self._trials)
        latency = self._per_op or fit_to_totals(
            self._timer.workload, widths, self._timer.dense_seconds / np.array(speedups)
        )
        room = latency.saved(slow.kept, fast.kept)
        # Predicted seconds for the whole of the dense time, going by the timings on either side.
        scale = room / max(1 / slow.speedup - 1 / fast.speedup, 1e-9)
        needed = 1 / slow.speedup - 1 / self._aim
        if self._on_floor(fast):
            # Narrowing hides behind the launches there, so `fast` says little about the way down to it.
            start = self._trials[0].speedup
            if slow.speedup > math.sqrt(start * self._aim):
                scale = min(scale, latency.saved(self._sizes, slow.kept) / (1 / start - 1 / slow.speedup))
            elif slow is self._trials[0]:
                scale = min(scale, self._timer.dense_seconds)
            if fast is not self.floor:
                scale = min(scale, room / 2 / needed)
        slack = scale * (self._window[1] - self._window[0]) / self._aim / 2
        steps, wide, narrow = self._steps, slow.kept, fast.kept
        allocator = Allocator(steps, latency, wide, narrow, slack / max(latency.total(self._sizes), 1e-30))
        kept = (
            allocator.by_loss(latency.total(wide) - scale * needed, self._losses, self._measured) if room > 0 else wide
        )
        if not (np.array_equal(kept, wide) or np.array_equal(kept, narrow)):
            return kept
        # The latency model predicts no step in between, but the timings show one.
        between = np.flatnonzero((steps.upper <= wide[steps.group]) & steps.down_to(narrow))
        taken = between[np.argsort(steps.evenly()[between], kind="stable")[: len(between) // 2]]
        return np.minimum(wide, steps.after(taken)) if len(taken) else None

    def _clock(self, kept: np.ndarray) -> Clock:
        return self._timer.clock(self._timer.variants.narrowed(kept, self._base))

    def _outside_slow_spells(self, narrow: Clock) -> float:
        """Time `narrow`. While even the narrowest model misses the target, launches are slow, so wait and retry."""
        allowed = self._timer.dense_seconds / self._target
        while True:
            start, seconds = time.monotonic(), narrow()
            is_patient = self._backend.waits_for_host and self._waited < MOST_WAITING_SECONDS
            if seconds <= allowed or not is_patient or self._narrowest() <= allowed:
                return seconds
            self._waited += time.monotonic() - start

    def _time(self, kept: np.ndarray, narrow: Clock, precise: Callable[[float], bool]) -> Trial:
        self._trials.append(Trial(kept, self._timer.speedup(narrow, precise)))
        return self._trials[-1]


def too_slow(options: Options, protected: int, reachable: float, dense_seconds: float) -> ValueError:
    dense = 1e3 * dense_seconds
    return ValueError(
        f"speedup={options.speedup} is out of reach: the furthest reachable is "
        f"speedup={math.floor(100 * reachable) / 100:.2f}. With every width at its minimum (min_channels="
        f"{options.min_channels}, max_sparsity={options.max_sparsity}, {protected} protected widths), "
        f"a forward still takes {dense / reachable:.3g} ms of the dense {dense:.3g} ms. "
        "A small batch, or a light model on a fast GPU, is bound by launching ops, whatever their width: give the "
        "batch and the runtime that you deploy with, such as runtime='cuda_graph'."
    )


def probe_widths(graph: Graph, steps: WidthSteps) -> list[np.ndarray]:
    """Dense first. Groups of one size get one width, so that repeated layers are timed once."""
    probes = np.tile(graph.sizes, (1 + len(PROBES), 1))
    for index, group in enumerate(graph.groups):
        units = np.append(steps.sizes[index], steps.lower[steps.group == index])
        alignments = np.gcd(units * group.channels_per_unit, 64)
        for kept, (fraction, alignment) in zip(probes[1:], PROBES):
            distance = np.abs(units / units[0] - fraction)
            kept[index] = units[np.argmin(distance + NEAR * (alignments != alignment))]
    return [np.array(kept) for kept in dict.fromkeys(map(tuple, probes))]
