"""The search command."""

import posixpath
import re
from json import dumps
from typing import Any

from torch import nn

import prune_kit
from prune_kit.cli.loaded import LoadedModel, check_writable, pick_metric
from prune_kit.cli.origins import save_with_origin
from prune_kit.compat.extras import require
from prune_kit.options import check_count
from prune_kit.storage.atomic import atomic_write
from prune_kit.tradeoff.page import search_page

_LOWER_IS_BETTER = re.compile("loss|error|err(?![a-z])", re.IGNORECASE)  # but not terrain_iou


def search(
    loaded: LoadedModel,
    options: dict[str, Any],
    *,
    max_drop: float | None = None,
    speedups: list[float] | None = None,
    output: str = "search",
    calibration_batches: int = 16,
    metric: str | None = None,
    val_batches: int | None = None,
) -> None:
    """Find the fastest model that loses no more than you can spare.

    Args:
        max_drop: How far the metric may fall, in its own units: 0.01 is one point of accuracy.
        speedups: The speed-ups to try, such as '[1.5,2]'. By default they are chosen by max_drop.
        output: The folder for pruned.pt, search.json and search.html.
        calibration_batches: How many training batches to calibrate on.
        metric: The logged metric, higher being better. By default, the first that validation logs. Data with no labels
            gives agreement with the dense model.
        val_batches: How many validation batches to score on, or 0 for agreement. By default, all.
    """
    require("plot", "The search's page")
    check_count("calibration_batches", calibration_batches)
    check_count("val_batches", val_batches or 0, lowest=0)
    if not loaded.has_loader("train_dataloader"):
        raise ValueError("search needs data to calibrate on. Give --data, such as a folder of photos with no labels.")
    paths = [posixpath.join(output, name) for name in ("pruned.pt", "search.json", "search.html")]
    for path in paths:
        check_writable(path)

    def evaluate(network: nn.Module) -> float:
        nonlocal metric
        metric, value = pick_metric(loaded.validate(network, val_batches), metric)
        if _LOWER_IS_BETTER.search(metric):
            raise ValueError(f"search needs a metric for which higher is better, not {metric}. Name one with --metric.")
        return value

    loaded.note_if_untrained()
    scored = val_batches != 0 and loaded.has_loader("val_dataloader")
    batches = loaded.training_batches(calibration_batches)
    found = prune_kit.search(
        loaded.network,
        loaded.example,
        batches,
        evaluate=evaluate if scored else None,
        max_drop=max_drop,
        speedups=speedups,
        **options,
    )
    found.metric_name = metric if scored and metric else found.metric_name
    print(found)
    save_with_origin(loaded.whole_with(found.model), loaded.specs, paths[0])
    for path, text in zip(paths[1:], (dumps(found.as_json(), indent=2), search_page(found, "Speed against accuracy"))):
        with atomic_write(path) as temporary:
            temporary.write_text(text, encoding="utf-8")
    print(f"Wrote {', '.join(paths)}")
