"""Matplotlib figures of a pruning run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor

from prune_kit.compat.extras import require

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.figure import Figure

KEPT, REMOVED, ACCENT = "#2563eb", "#d9dee7", "#d9480f"
PLOTTED_METRICS = 3
_MAP_SIDE = 128
_MAPS_IN_FIGURE = 12
_NAMED_BARS = 60


def make_figures(
    summary: Mapping[str, Any], filter_sums: Mapping[str, Tensor], history: Sequence[Mapping[str, Any]]
) -> dict[str, Figure]:
    """The figures that there is data for, out of "widths", "filter_sums" and "ramp"."""
    figures = {}
    if summary["layers"]:
        figures["widths"] = widths_figure(summary)
    if filter_sums:
        figures["filter_sums"] = _filter_sums_figure(filter_sums)
    if history:
        figures["ramp"] = ramp_figure(history)
    return figures


def widths_figure(summary: Mapping[str, Any]) -> Figure:
    layers = summary["layers"]
    figure = blank_figure(10, 4)
    axes = figure.subplots()
    if summary["granularity"] == "channel":
        dense, kept = ([layer[key][0] for layer in layers] for key in ("shape", "kept_shape"))
        axes.set_ylabel("channels")
    else:
        dense, kept = [100] * len(layers), [100 * (1 - layer["sparsity"]) for layer in layers]
        axes.set_ylabel("% of weights")
    positions = range(len(layers))
    axes.bar(positions, dense, color=REMOVED, label="removed")
    axes.bar(positions, kept, color=KEPT, label="kept")
    if len(layers) <= _NAMED_BARS:
        axes.set_xticks(positions, [_short(layer["name"]) for layer in layers], rotation=90, size=7, parse_math=False)
    else:
        axes.set_xlabel("layer")
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def metric_names(history: Iterable[Mapping[str, Any]]) -> list[str]:
    """The names of the logged metrics, with validation metrics first."""
    return sorted({name for row in history for name in row["metrics"]}, key=lambda name: ("val" not in name, name))


def ramp_figure(history: Sequence[Mapping[str, Any]]) -> Figure:
    """Each metric by epoch, over the sparsity at that epoch."""
    shown: list[str | None] = [*metric_names(history)[:PLOTTED_METRICS]] or [None]
    figure = blank_figure(10, 3)
    epochs = [row["epoch"] for row in history]
    for name, ramp in zip(shown, figure.subplots(1, len(shown), squeeze=False)[0]):
        ramp.fill_between(epochs, [100 * row["sparsity"] for row in history], color=REMOVED)
        ramp.set(xlabel="epoch", ylim=(0, 100))
        ramp.set_ylabel("% pruned (shaded)", color="grey")
        ramp.locator_params(axis="x", integer=True)
        if name is not None:
            metric = ramp.twinx()
            rows = [row for row in history if name in row["metrics"]]
            metric.plot([row["epoch"] for row in rows], [row["metrics"][name] for row in rows], ".-", color=ACCENT)
            metric.tick_params(axis="y", colors=ACCENT)
            metric.set_title(_short(name), color=ACCENT, parse_math=False)
    return figure


def sensitivity_figure(result: Mapping[str, Any]) -> Figure:
    """One row for each group, coloured by the metric's change from the unpruned model."""
    groups, fractions = result["groups"], result["fractions"]
    changes = [[value - result["baseline"] for value in group["values"]] for group in groups]
    reach = max(abs(change) for row in changes for change in row) or 1
    figure = blank_figure(7, 1.5 + 0.2 * len(groups))
    axes = figure.subplots()
    image = axes.imshow(changes, cmap="PuOr_r", vmin=-reach, vmax=reach, aspect="auto")
    axes.set_xticks(range(len(fractions)), [f"{fraction:.0%}" for fraction in fractions])
    axes.set_yticks(range(len(groups)), [_short(group["name"]) for group in groups], size=8, parse_math=False)
    axes.set_xlabel("share of the group's channels removed")
    figure.colorbar(image).set_label(f"change in {result['metric']} from {result['baseline']:.4g}", parse_math=False)
    return figure


def heat_map(sums: Tensor) -> np.ndarray:
    """RGBA bytes for one layer's [K, C] sums, relative to its largest. Zeros are white."""
    from matplotlib import colormaps

    values = sums.detach().float().abs()
    if max(values.shape) > _MAP_SIDE:
        # Sampling, unlike averaging, leaves a pruned row or column visibly zero.
        values = F.interpolate(values[None, None], [min(side, _MAP_SIDE) for side in values.shape])[0, 0]
    values = values.cpu()
    scaled = (values / values.max()).masked_fill(values == 0, float("nan"))
    return colormaps["viridis"].with_extremes(bad="white")(scaled.numpy(), bytes=True)


def _filter_sums_figure(filter_sums: Mapping[str, Tensor]) -> Figure:
    names = list(filter_sums)
    names = names[:: -(-len(names) // _MAPS_IN_FIGURE)]
    rows = -(-len(names) // 4)
    figure = blank_figure(10, 2.5 * rows)
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 4, place)
        outputs, inputs = filter_sums[name].shape
        axes.imshow(heat_map(filter_sums[name]), aspect="auto", interpolation="nearest")
        axes.set(xticks=[], yticks=[], xlabel=f"C = {inputs}", ylabel=f"K = {outputs}")
        axes.set_title(_short(name), size=8, parse_math=False)
    return figure


def blank_figure(width: float, height: float) -> Figure:
    require("plot", "Plotting")
    # A bare Figure needs no display and is freed like any object, unlike one from pyplot.
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _short(name: str) -> str:
    return name if len(name) <= 32 else f"…{name[-31:]}"
