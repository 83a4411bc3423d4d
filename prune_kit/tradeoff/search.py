"""The fastest model that loses no more than the user can spare."""

from __future__ import annotations

import math
import reprlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import count
from typing import Any, Unpack

import torch
from torch import nn
from tqdm.auto import tqdm

from prune_kit.model.checks import check_model
from prune_kit.model.copying import plain_copy, scratch_copy
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.options import TARGETS, Options, check_number
from prune_kit.options.signatures import CutOptions, shows_options
from prune_kit.reporting.table import counted_costs
from prune_kit.runtimes.onnx_runtime import GAIN, OnnxRuntime
from prune_kit.runtimes.runtime import Runtime
from prune_kit.tasks.drift import Drift, Measure, describe_tasks
from prune_kit.tradeoff.candidates import Candidates, same_weights
from prune_kit.tradeoff.files import Files, Timed, stand_in
from prune_kit.tradeoff.result import DENSE, INT8, PRUNED, RESIZED, Found, Point

DEFAULT_SPEEDUPS = (1.25, 1.5, 2.0)
# With `max_drop`, the speed-up climbs until one loses too much, and then the gap is halved.
FIRST_SPEEDUP, CLIMB, TRIES, TRIES_WITH_A_RESIZE = 1.5, 4 / 3, 4, 3
SMALLEST_GAP = 1.04
AIMS = 3  # at a given speed-up, where a stand-in times the plan and the file may fall short


@shows_options(CutOptions, dimensions="all")
def search(
    model: nn.Module,
    example_inputs: Any,
    calibration: Iterable[Any],
    *,
    evaluate: Callable[[nn.Module], float] | None = None,
    max_drop: float | None = None,
    speedups: Sequence[float] | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[CutOptions],
) -> Found:
    """Prune copies of a model to several measured speeds, evaluate each, and choose the fastest within a drop.

    Args:
        model: The dense model. It is left alone.
        example_inputs: One input of the forward: a tensor, a tuple of arguments or a dict. Speeds are timed on it.
        calibration: Input batches or a DataLoader. It needs no labels.
        evaluate: A function from a model to a number, higher being better. By default the task's metric against the
            dense model, on held-out calibration data.
        max_drop: How far that number may fall below the dense model's. With none, the fastest model is chosen.
        speedups: The speed-ups to try. By default 1.25, 1.5 and 2, or with `max_drop`, a search that starts at 1.5.
        example_kwargs: Further keyword arguments of the forward.
        dimensions: What may be cut: "all", or a list out of "channels", "heads", "blocks", "resolution" and
            "upsampling".
        **options: The shared options, which docs/options.md describes. Give no target.

    Returns:
        A result that prints as a table. `.model` is the chosen model, `.export(path)` writes it, and `.points` has
        every model that was evaluated.

    Raises:
        ValueError: If an option is invalid, a target is given, or `calibration` is missing.
        TypeError: If an option is unknown, or has the wrong type.

    Example:
        >>> import prune_kit, torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
        >>> inputs = torch.randn(256, 8)
        >>> def seconds(model, inputs):  # stands in for a timing on your device
        ...     return 1e-6 * sum(weight.numel() for weight in model.parameters())
        >>> found = prune_kit.search(model, inputs[:2], [inputs], speedups=[1.5], runtime=seconds, recover=0)
        >>> found.best.speedup >= 1.5
        True
    """
    parsed = _checked(evaluate, max_drop, speedups, dict(options))
    if calibration is None:
        raise ValueError("search needs calibration batches. They need no labels.")
    check_model(model)
    fixed = sorted(set(speedups or (DEFAULT_SPEEDUPS if max_drop is None else ())))
    runtime = Runtime.of(parsed.runtime)
    has_files = runtime.kind is OnnxRuntime
    tries = TRIES - (parsed.effort == "quick")  # the last gap is within the error of its rougher timings
    most = 1 + runtime.int8 + ((1 + (AIMS if has_files else 1)) * len(fixed) or tries + TRIES_WITH_A_RESIZE)
    tqdm.write(f"The search takes at most {most} evaluations.", file=sys.stderr)
    example = Example.for_model(model, example_inputs, example_kwargs)
    with _working():
        planned = replace(parsed, runtime=stand_in(runtime)) if has_files else parsed
        candidates = Candidates(model, example, calibration, planned)
        files = Files(runtime, candidates.dense, example, candidates.batches, parsed.task) if has_files else None
    with tqdm(desc="Searching", total=most, unit="model", leave=False, disable=None) as progress:
        run = _Search(candidates, files, example, evaluate, max_drop, progress)
        run.found.task = parsed.task
        try:
            run.through(fixed) if fixed else run.towards_the_drop(tries)
        except (KeyboardInterrupt, SystemExit) as stop:
            if isinstance(stop, SystemExit) and not isinstance(stop.__context__, KeyboardInterrupt):
                raise  # a Trainer inside `evaluate` turns Ctrl-C into an exit, but any other exit is meant
            run.found.interrupted = True
            run.note("The search was interrupted. The points that were finished are kept.")
    run.say_how_sure()
    if max_drop is not None and run.found.best is run.found.points[0]:
        warnings.warn(run.found.verdict, stacklevel=2)
    return run.found


def _checked(evaluate: Any, max_drop: Any, speedups: Any, options: dict[str, Any]) -> Options:
    if given := [name for name in TARGETS if options.get(name) is not None]:
        raise ValueError(f"search chooses the target itself, so leave out {given[0]}. Give max_drop or speedups.")
    if evaluate is not None and not callable(evaluate):
        raise TypeError(f"evaluate must be a function from a model to a number; got a {type(evaluate).__name__}.")
    if max_drop is not None and evaluate is None:
        check_number(
            "max_drop", max_drop, lambda value: 0 <= value < 1, "a fraction of the task's metric, from 0 to below 1"
        )
    elif max_drop is not None:
        check_number("max_drop", max_drop, lambda value: value >= 0, "at least 0, in the metric's units")
    if speedups is not None and not (isinstance(speedups, list | tuple) and speedups):
        raise TypeError(f"speedups must be a list such as [1.5, 2]; got {speedups!r}.")
    for speedup in speedups or ():
        check_number("Each of speedups", speedup, lambda value: value > 1, "a factor above 1, such as 1.5")
    return Options.parse(options | {"dimensions": options.get("dimensions") or "all", "speedup": FIRST_SPEEDUP})


@contextmanager
def _working() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


class _Search:
    def __init__(
        self,
        candidates: Candidates,
        files: Files | None,
        example: Example,
        evaluate: Callable[[nn.Module], float] | None,
        max_drop: float | None,
        progress: tqdm[Any],
    ) -> None:
        self._candidates, self._example, self._evaluate, self._progress = candidates, example, evaluate, progress
        notes: list[str] = []
        self._files = files
        self._measures: dict[nn.Module, Measure] = {}
        self._planned: dict[nn.Module, float] = {}  # the speed-up of each cut, as the planner timed it
        self._uncut = 1.0  # the speed-up with no cut
        # Without the dense model's metric no other means anything, so an error here ends the search.
        if evaluate is not None:
            name, metric = "metric", self._metric(candidates.dense)
        else:
            if (drift := self._drift(candidates.dense)) is None:
                raise ValueError("This model's outputs can't be compared with the dense model's, so give evaluate.")
            name, metric = " or ".join(dict.fromkeys(one.metric for one in drift.outputs)), drift.worst.value
            notes = describe_tasks(asdict(drift))
            progress.update()
        dense = self._point(DENSE, candidates.dense, 1.0, "", metric, files.dense if files else None)
        self.found = Found(points=[dense], metric_name=name, max_drop=max_drop, notes=notes, example=example)
        if files:
            notes.append(f"Each speed is that of a file, over the dense float one's ({files.setting}).")
            if files.int8:
                self._add_int8_alone(files)
        with _working():
            self._furthest = candidates.furthest()

    def _add_int8_alone(self, files: Files) -> None:
        """An error here would come again with every cut, so it too ends the search."""
        model, timed = plain_copy(self._candidates.dense), files.timed(None)
        point = self._point(INT8, model, timed.speedup, "", self._metric(model, timed), timed)
        self.found.points.append(point)
        self.found.notes.append(f"All files but the dense one have {timed.kept.exported.quantisation} quantisation.")
        self._uncut = timed.speedup
        if timed.speedup <= GAIN:
            self.note(f"int8 is no faster on this CPU: alone it runs at {timed.speedup:.2f}×. Try int8=False.")
        if not self.found.accepts(point):
            self.note("int8 alone already loses more than max_drop. Try int8=False.")

    def note(self, text: str) -> None:
        self.found.notes.append(text)
        warnings.warn(text, stacklevel=1)

    def say_how_sure(self) -> None:
        """Add a note if the held-out samples are too few for the label-free metric to support the verdict."""
        found, measures = self.found, self._measures
        if measure := measures.get(found.best.model) or next(iter(measures.values()), None):
            found.samples = measure.samples
            if found.max_drop is not None and abs(1 - measure.value - found.max_drop) < measure.margin:
                self.note(
                    f"{measure.samples} held-out samples are too few to be sure of a drop of {found.max_drop:g}: "
                    f"the {measure.metric} may be off by {measure.margin:.2g}. Give more data, or evaluate."
                )

    def through(self, speedups: Sequence[float]) -> None:
        for speedup in speedups:
            if speedup > self._furthest:
                self.note(f"{speedup:g}× is out of reach: the smallest model allowed runs at {self._furthest:.2f}×.")
            else:
                self._aim_at(speedup)

    def _aim_at(self, speedup: float) -> None:
        """With int8, `speedup` is what the cut adds to it."""
        aim = speedup
        for attempt in range(AIMS):
            points = self._try(aim, with_resize=attempt == 0)
            if not (self._files and points) or (reached := points[-1].speedup / self._uncut) >= speedup:
                return
            planned = max(aim, self._planned.get(points[-1].model, aim))
            aim = min(planned * SMALLEST_GAP * speedup / reached, self._furthest / SMALLEST_GAP)
            if aim <= planned:
                break
        self.note(f"The last cut for {speedup:g}× made its file only {reached:.2f}× as fast.")

    def towards_the_drop(self, tries: int) -> None:
        good, bad = 1.0, math.inf
        for attempt in range(tries):
            rungs = (FIRST_SPEEDUP * CLIMB**rung for rung in count())
            speedup = math.sqrt(good * bad) if bad < math.inf else next(s for s in rungs if s > SMALLEST_GAP**2 * good)
            speedup = min(speedup, self._furthest / SMALLEST_GAP)
            if speedup < SMALLEST_GAP * good:
                if attempt == 0:
                    self.note(f"Nothing was tried: the smallest model allowed runs at {self._furthest:.2f}×.")
                return
            if not any(map(self.found.accepts, self._try(speedup, with_resize=attempt < TRIES_WITH_A_RESIZE))):
                bad = speedup
            good = max(self._planned.get(point.model, 1.0) for point in filter(self.found.accepts, self.found.points))
            bad = bad if bad > good else math.inf

    def _try(self, speedup: float, with_resize: bool) -> list[Point]:
        # The resize comes first, so that a best cut that is no more than that goes by its name.
        points, builders = [], ((RESIZED, self._candidates.resized), (PRUNED, self._candidates.pruned))
        for kind, build in builders[not with_resize :]:
            try:
                with _working():
                    if not (built := build(speedup)):
                        continue
                    model, planned, cut = built
                    if known := [one for one in self.found.points if one.cut == cut and same_weights(one.model, model)]:
                        points += known
                        continue
                    timed = self._files.timed(model) if self._files else None
            except (
                ValueError,
                RuntimeError,
                OSError,
            ) as error:  # such as no memory: the finished points are worth more
                self.note(f"No model was made for {speedup:.2f}×: {first_line(error)}")
                continue
            self._planned[model], measured = planned, timed.speedup if timed else planned
            try:
                points.append(self._point(kind, model, measured, cut, self._metric(model, timed), timed))
            except Exception as error:  # the user's function can raise anything
                points.append(self._point(kind, model, measured, cut, None, timed, first_line(error)))
                self.note(f"The model at {measured:.2f}× ({kind}) could not be evaluated: {first_line(error)}")
            self.found.points[1:] = sorted([*self.found.points[1:], points[-1]], key=lambda point: point.speedup)
        return points

    def _drift(self, model: nn.Module) -> Drift | None:
        with _working():
            return self._candidates.judge.drift(scratch_copy(model).float())

    def _metric(self, model: nn.Module, timed: Timed | None = None) -> float:
        """A float file has been checked to compute what its model does. An int8 file must run itself."""
        self._progress.update()
        int8 = self._files if self._files and self._files.int8 else None
        if self._evaluate is None:
            if (drift := int8.drift(timed.file) if int8 and timed else self._drift(model)) is None:
                raise ValueError("Its outputs can't be compared with the dense model's.")
            self._measures[model] = drift.worst
            return drift.worst.value
        if int8 and timed:
            answer = int8.evaluated(self._evaluate, model, timed.file)
        else:
            answer = self._evaluate(plain_copy(model))  # a copy, since a Trainer moves what it is given
        try:
            metric = float(answer)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"evaluate must return one number; got {reprlib.repr(answer)}.") from None
        if not math.isfinite(metric):
            raise ValueError(f"evaluate returned {metric}.")
        return metric

    def _point(
        self,
        kind: str,
        model: nn.Module,
        speedup: float,
        cut: str,
        metric: float | None,
        timed: Timed | None,
        error: str | None = None,
    ) -> Point:
        costs = counted_costs(model, self._example)
        if timed:
            costs |= {"file": timed.kept, "file_bytes": timed.file.bytes}
        return Point(kind=kind, speedup=speedup, metric=metric, cut=cut, error=error, model=model, **costs)
