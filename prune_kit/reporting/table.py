"""The before/after table that ends every run."""

import io
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from prune_kit.graph.tracer import batch_size_of, count_macs
from prune_kit.latency.probes import wall_seconds
from prune_kit.model.copying import device_of, scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.modes import sandbox
from prune_kit.model.nested import tensors_in
from prune_kit.reporting.text import columns, count

_TIMING_SECONDS = 0.2
_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "params": ("Parameters", count),
    "macs": ("MACs", count),
    "file_bytes": ("File size", lambda size: count(size, "B")),
    "latency": ("Latency", lambda seconds: f"{seconds * 1e3:.2f} ms"),
}


def measure(model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The figures of one column. They come from a copy, so `model` and the random state stay as they are."""
    example = Example.of(args, kwargs)
    model = scratch_copy(model)
    device = device_of(model)
    counted = counted_costs(model, example)
    inputs, keywords = example.inputs_for(model)
    with sandbox(device):
        latency = _median_seconds(lambda: example.call(model, *inputs, **keywords), device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    shapes = ["×".join(map(str, tensor.shape)) for tensor in tensors_in((inputs, keywords)) if tensor.ndim > 1][:1]
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    return {
        "zeros": sum(int((weight == 0).sum()) for weight in weights) / max(sum(map(torch.numel, weights)), 1),
        **counted,
        "latency": latency,
        "setting": ", ".join([f"eager PyTorch on {hardware}", *(f"input {shape}" for shape in shapes)]),
    }


def counted_costs(model: nn.Module, example: Example) -> dict[str, Any]:
    """The figures that need no clock."""
    torch.save(model.state_dict(), saved := io.BytesIO())
    params = sum(parameter.numel() for parameter in model.parameters())
    return {"params": params, "macs": macs_per_sample(model, example), "file_bytes": saved.tell()}


def macs_per_sample(model: nn.Module, example: Example) -> float:
    return count_macs(model, example) / batch_size_of(example)


def _median_seconds(run: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < _TIMING_SECONDS:
        times.append(wall_seconds(run, device))
    return statistics.median(times[1:])  # the first call warms up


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
