"""The search command."""

import posixpath
import warnings
from dataclasses import replace
from json import dumps
from typing import Any

from torch import nn

import prune_kit
from prune_kit.cli.loaded import LoadedModel
from prune_kit.cli.origins import save_with_origin
from prune_kit.cli.outputs import Outputs
from prune_kit.cli.scoring import Score, Validation
from prune_kit.compat.extras import require
from prune_kit.model.errors import first_line
from prune_kit.options import check_count
from prune_kit.reporting.answers import side_by_side, task_metric
from prune_kit.reporting.metrics import should_rise
from prune_kit.storage.atomic import atomic_write
from prune_kit.storage.paths import is_file
from prune_kit.tasks.drift import FEWEST_SAMPLES
from prune_kit.tradeoff.page import search_page
from prune_kit.tradeoff.result import Found

_NAMES = ("pruned.pt", "search.json", "search.html", "model.onnx")
_TRIAL_BATCHES = 2  # as in Lightning's sanity check


def search(
    loaded: LoadedModel,
    options: dict[str, Any],
    files: Outputs,
    *,
    max_drop: float | None = None,
    speedups: list[float] | None = None,
    output: str = "search",
    calibration_batches: int | None = None,
    metric: str | None = None,
    higher_is_better: bool | None = None,
    val_batches: int | None = None,
) -> None:
    """Find the fastest model that loses no more than you can spare.

    Args:
        max_drop: How far the metric may worsen, in its own units: 0.01 is one point of accuracy.
        speedups: The speed-ups to try, such as '[1.5,2]'. By default they are chosen by max_drop.
        output: The folder for pruned.pt, search.json and search.html, and under ONNX Runtime for model.onnx.
        calibration_batches: How many training batches to calibrate on. By default, as many as the effort affords.
        metric: The logged metric. By default, the first that validation logs. Data with no labels gives the task's
            metric, against the dense model.
        higher_is_better: Which way the metric is better. By default, what its torchmetrics object or its name says.
        val_batches: How many validation batches to score on, or 0 for the task's metric. By default, all.
    """
    require("plot", "The search's page")
    check_count("calibration_batches", 1 if calibration_batches is None else calibration_batches)
    check_count("val_batches", val_batches or 0, lowest=0)
    if not loaded.has_loader("train_dataloader"):
        raise ValueError("search needs data to calibrate on. Give --data, such as a folder of images with no labels.")
    _paths(output, files)

    validation, sign, scores = Validation(loaded, val_batches, options["task"]), 1, list[Score]()
    trial = validation.first_score(metric, _TRIAL_BATCHES)
    if (
        trial
        and not (metric or higher_is_better is not None)
        and _has_nothing_to_lose(trial, max_drop, loaded, validation)
    ):
        warnings.warn(
            "The labels are not used, since the dense model gets so few right that any cut would be within max_drop.",
            stacklevel=1,
        )
    elif trial:
        metric, sign = trial.metric, _sign(trial.metric, higher_is_better, validation)
    elif metric or higher_is_better is not None:
        flag = "--metric" if metric else "--higher_is_better"
        raise ValueError(
            f"{flag} can't be used, since {validation.obstacle}. Without it, search goes by the task's metric."
        )

    def evaluate(network: nn.Module) -> float:
        scores.append(validation.score(network, metric))
        return sign * scores[-1].value

    loaded.note_if_untrained()
    found = prune_kit.search(
        loaded.network,
        loaded.example_to_cut(),
        loaded.feed.calls(calibration_batches),
        evaluate=evaluate if metric else None,
        max_drop=max_drop,
        speedups=speedups,
        **options,
    )
    if metric:
        found.metric_name = metric if sign > 0 else f"-{metric}"
        found.samples = scores[0].samples
        found.notes += [scores[0].basis] * (found.samples < FEWEST_SAMPLES or found.best is found.points[0])
    print(found)
    if not found.interrupted:
        answers: list[str] = []
        try:
            answers = _answers(found, loaded, calibration_batches, options)
        except Exception as error:  # a fault in the page must not lose a finished search
            warnings.warn(f"The page shows no answers: {first_line(error)}", stacklevel=1)
        finally:
            _write(found, loaded, output, files, answers)
        return
    if len(found.points) > 1:  # keep the finished points, in a folder that marks them as incomplete
        _write(found, loaded, posixpath.join(output, "interrupted"), files, [])
    raise KeyboardInterrupt


def _has_nothing_to_lose(trial: Score, max_drop: float | None, loaded: LoadedModel, validation: Validation) -> bool:
    """Whether the allowed drop covers the whole accuracy, which can't fall below 0."""
    if max_drop is None or trial.metric != "val_acc" or trial.value > max_drop:
        return False
    return validation.score(loaded.network, trial.metric).value <= max_drop


def _paths(folder: str, files: Outputs) -> list[str]:
    return [files.choose(posixpath.join(folder, name)) for name in _NAMES]


def _answers(found: Found, loaded: LoadedModel, count: int | None, options: dict[str, Any]) -> list[str]:
    """The sample answers of the model that is handed over, which with int8 is the ONNX file."""
    if (best := found.best) is found.points[0]:
        return []
    model = best.file.serve(best.model) if best.file and best.file.exported.quantisation else best.model
    batches = loaded.batches(count, options)
    return [*task_metric(batches, model), *side_by_side(batches, model, loaded.words())]


def _write(found: Found, loaded: LoadedModel, folder: str, files: Outputs, answers: list[str]) -> None:
    paths = _paths(folder, files)
    texts = dumps(found.as_json(), indent=2), search_page(found, "Speed against accuracy", answers)
    with atomic_write(paths[0], keep_earlier=True) as temporary:
        save_with_origin(loaded.whole_with(found.model), loaded.specs, temporary)
        for path, text in zip(paths[1:], texts):
            temporary.with_name(posixpath.basename(path)).write_text(text, encoding="utf-8")
        timed = found.export(temporary.with_name(posixpath.basename(paths[3]))) if found.best.file else None
    print(f"Wrote {', '.join(paths[:3])}")
    if timed:
        print(replace(timed, path=paths[3]))
    elif is_file(paths[3]):
        print(f"{paths[3]} is from an earlier search.")


def _sign(metric: str, given: bool | None, validation: Validation) -> int:
    """1 if a higher metric is better and -1 if a lower one is, since the search maximises."""
    for rises in (given, validation.rising.get(metric.partition("/dataloader_idx_")[0]), should_rise(metric)):
        if rises is not None:
            return 1 if rises else -1
    raise ValueError(
        f"search can't tell whether {metric} should rise or fall. Set --higher_is_better to true or false, "
        "or name another metric with --metric."
    )
