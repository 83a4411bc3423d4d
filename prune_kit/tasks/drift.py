"""How far a model's outputs lie from the dense model's, in each task's own terms."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from prune_kit.tasks.objective import Objective, Reading
from prune_kit.tasks.task import Task

FEWEST_SAMPLES = 30  # the usual least for a mean to be trusted


@dataclass(frozen=True, kw_only=True)
class Measure:
    """One output's result. `value` is 1 for the dense model, and the true one may lie `margin` to either side."""

    name: str
    task: str
    reason: str | None
    """Why the task was inferred, or None if the user gave it."""
    metric: str
    value: float
    margin: float
    samples: int
    metrics: dict[str, float]
    text: str
    is_poor: bool


@dataclass(frozen=True, kw_only=True)
class Drift:
    """`agreement` is that of the first output, if it has classes."""

    loss: float
    relative_error: float
    agreement: float | None
    samples: int
    held_out: bool
    outputs: list[Measure]

    @property
    def worst(self) -> Measure:
        return min(self.outputs, key=lambda measure: measure.value)


class Meter:
    """Gathers a `Drift`, batch by batch."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._rows: list[tuple[int, float, float]] = []
        self._tallies: dict[Task, list[Any]] = defaultdict(list)

    def add(self, ours: Reading, wanted: Reading, samples: int, unled: Reading | None = None) -> None:
        """If `ours` was made to pick the rows of `wanted`, then `unled` is the same model's with its own picks."""
        pairs = list(self._objective.pairs(ours, wanted))
        loss = sum(float(task.loss(*pair)) for task, *pair in pairs)
        errors = [float(task.squared_error(*pair)) for task, *pair in pairs]
        tallied = [pair for pair in pairs if not pair[0].scores_own_picks]
        own = zip(self._objective.tasks, (unled or ours).values, wanted.values)
        tallied += [(task, one, other) for task, one, other in own if task.scores_own_picks and one and other]
        for task, one, other in tallied:
            self._tallies[task].append(task.tally(one, other))
        if tallied:
            self._rows.append((samples, loss, sum(errors) / max(len(errors), 1)))

    def drift(self, *, held_out: bool) -> Drift | None:
        """None if no output could be compared."""
        if not self._rows:
            return None
        counts, losses, errors = np.nan_to_num(np.array(self._rows).T, nan=math.inf, posinf=math.inf)
        loss, error = (float(np.average(values, weights=counts)) for values in (losses, errors))
        samples = int(counts.sum())
        outputs = [self._measure(task, samples) for task in self._objective.tasks if task in self._tallies]
        return Drift(
            loss=loss,
            relative_error=math.sqrt(error),
            agreement=outputs[0].metrics.get("agreement"),
            samples=samples,
            held_out=held_out,
            outputs=outputs,
        )

    def _measure(self, task: Task, samples: int) -> Measure:
        metrics = {name: 0.0 if math.isnan(one) else one for name, one in task.metrics(self._tallies[task]).items()}
        metric, value = next(iter(metrics)), task.value(metrics)
        return Measure(
            name=task.output,
            task=task.name or "your own loss",
            reason=task.reason,
            metric=metric,
            value=value,
            margin=task.margin(value, samples),
            samples=samples,
            metrics=metrics,
            text=task.describe(metrics),
            is_poor=any(metrics.get(name, least) < least for name, least in task.least.items()),
        )


def describe_drift(drift: Mapping[str, Any]) -> str:
    """`drift` is a `Drift` as a dict. One that was saved by release 0.2.0 has no "outputs"."""
    where = f"{drift['samples']} {'held-out' if drift['held_out'] else 'calibration'} sample"
    where += "s" * (drift["samples"] != 1)
    outputs = drift.get("outputs", ())
    clauses = [f"in {one['name']!r}, {one['text']}" if len(outputs) > 1 else one["text"] for one in outputs]
    if not outputs:
        top = "" if drift["agreement"] is None else f"{drift['agreement']:.1%} keep the dense model's top class, and "
        clauses = [f"{top}the outputs moved by {drift['relative_error']:.1%} of their spread"]
    doubt = " That is too few samples to be sure." * (drift["samples"] < FEWEST_SAMPLES)
    return f"On {where}, {'; '.join(clauses)}.{doubt}"


def describe_tasks(drift: Mapping[str, Any]) -> list[str]:
    """A sentence on the tasks that were inferred, if any were."""
    inferred = [one for one in drift.get("outputs", ()) if one["reason"]]
    if not inferred:
        return []
    clauses = [f"{one['name']!r} as {one['task']}, since {one['reason']}" for one in inferred]
    return [f"Judged {'; '.join(clauses)}. Set task= if that is wrong."]
