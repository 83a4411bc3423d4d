"""The before/after table that ends every run."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from prune_kit.graph.tracer import batch_size_of, count_macs
from prune_kit.latency.timer import Timer
from prune_kit.latency.variants import Variants
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.reporting.text import columns, count
from prune_kit.runtimes.runtime import RuntimeOption

_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "params": ("Parameters", count),
    "macs": ("MACs", count),
    "file_bytes": ("File size", lambda size: count(size, "B")),
    "latency": ("Latency", lambda seconds: f"{seconds * 1e3:.2f} ms"),
}


def measure(
    dense: nn.Module, pruned: nn.Module, example: Example, runtime: RuntimeOption = "eager"
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The figures of both columns. They come from copies, so the models and the random state stay as they are."""
    timer = Timer(dense, example, None, runtime)
    with timer.running():
        other = Variants(timer.backend.placed(pruned), timer.variants.example, None).dense
        speedup = timer.speedup(timer.clock(other), lambda _: False)
    setting = timer.backend.describe(timer.variants.example)

    def column(model: nn.Module, latency: float) -> dict[str, Any]:
        weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        zeros = sum(int((weight == 0).sum()) for weight in weights) / max(sum(map(torch.numel, weights)), 1)
        return {"zeros": zeros, **counted_costs(model, example), "latency": latency, "setting": setting}

    return column(scratch_copy(dense), timer.dense_seconds), column(scratch_copy(pruned), timer.dense_seconds / speedup)


def counted_costs(model: nn.Module, example: Example) -> dict[str, Any]:
    """The figures that are counted, not timed."""
    torch.save(model.state_dict(), saved := io.BytesIO())
    params = sum(parameter.numel() for parameter in model.parameters())
    return {"params": params, "macs": macs_per_sample(model, example), "file_bytes": saved.tell()}


def macs_per_sample(model: nn.Module, example: Example) -> float:
    return count_macs(model, example) / batch_size_of(example)


def format_table(
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    metric_name: str | None = None,
    metric_before: float | None = None,
    metric_after: float | None = None,
) -> str:
    """`before` and `after` come from `measure`."""
    rows = [("", "Before", "After", "Change")]
    for key, (label, show) in _ROWS.items():
        change = f"{after[key] / before[key]:.2f}×" if before[key] else ""
        rows.append((label, show(before[key]), show(after[key]), change))
    if metric_name is not None:
        shown = ["-" if value is None else f"{value:.4f}" for value in (metric_before, metric_after)]
        change = "" if metric_before is None or metric_after is None else f"{metric_after - metric_before:+.4f}"
        rows.append((metric_name, shown[0], shown[1], change))
    lines = [columns(rows, "<>>>"), f"MACs: one sample. Latency: median, {after['setting']}."]
    if all(after[key] == before[key] for key in ("params", "macs")):
        lines.append(
            f"{after['zeros']:.1%} of the weights are zero. "
            "No layer changed shape: zeros alone make a model neither smaller nor faster."
        )
    return "\n".join(lines)
