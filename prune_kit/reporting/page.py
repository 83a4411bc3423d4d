"""Lay a run out as one HTML page that loads nothing from elsewhere."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from html import escape
from typing import Any

from torch import Tensor

from prune_kit.reporting.answers import metric_table
from prune_kit.reporting.figures import heat_map, ramp_figure, widths_figure
from prune_kit.reporting.markup import document, image, table
from prune_kit.reporting.text import costs_of, count, describe_cut, shape


def render(
    title: str,
    summary: Mapping[str, Any],
    filter_sums: Mapping[str, Tensor],
    history: Sequence[Mapping[str, Any]] | None,
    results: Sequence[str] = (),
) -> str:
    """`history` is None for a cut in one shot. `results` are further parts, which follow the overview."""
    ramp = image(ramp_figure(history).savefig, "Metrics by epoch") if history else "<p>No epochs were recorded.</p>"
    parts = [
        *_overview(summary, trains_on=history is not None),
        *results,
        "<h2>Widths per layer</h2>" if summary["granularity"] == "channel" else "<h2>Weights per layer</h2>",
        *_layers(summary),
        *(() if history is None else ("<h2>Metrics against the ramp</h2>", ramp)),
        "<h2>Left whole, and why</h2>",
        _protected(summary["protected"]),
        "<h2>Filter sums</h2>",
        *_heat_maps(filter_sums),
    ]
    return document(title, parts)


def _overview(summary: Mapping[str, Any], trains_on: bool) -> Iterable[str]:
    notes = [f"Granularity {summary['granularity']}, {summary['sparsity']:.1%} pruned."]
    if summary["progress"] < 1:
        notes.append(f"The target has not been reached: the ramp stands at {summary['progress']:.0%}.")
    if summary["granularity"] != "channel":
        notes.append("The layers keep their shapes: zeros alone make nothing faster.")
    yield f"<p>{escape(' '.join(notes + describe_cut(summary, trains_on=trains_on)))}</p>"
    rows = [
        (label, count(cost["dense"]), count(cost["kept"]), f"{cost['kept'] / max(cost['dense'], 1):.1%}")
        for label, cost in (("Parameters", summary["params"]), ("MACs", costs_of(summary)["macs"]))
    ]
    yield table(("", "Dense", "Kept", "Share kept"), rows)
    if (summary.get("drift") or {}).get("outputs"):
        yield "<h2>Right after the cut, before any further training</h2>" if trains_on else "<h2>What the cut cost</h2>"
        yield metric_table(summary["drift"])


def _layers(summary: Mapping[str, Any]) -> Iterable[str]:
    yield image(partial(widths_figure(summary).savefig, dpi=150), "What each layer keeps")
    rows = [
        (layer["name"], shape(layer["shape"]), shape(layer["kept_shape"]), f"{layer['sparsity']:.1%}")
        for layer in summary["layers"]
    ]
    listing = table(("Layer", "Dense shape", "Kept shape", "Weights pruned"), rows)
    yield f"<details><summary>All {len(rows)} layers as a table</summary>{listing}</details>"


def _protected(groups: Sequence[Mapping[str, Any]]) -> str:
    if not groups:
        return "<p>Nothing was protected.</p>"
    return table(
        ("Group", "Channels", "Reason", "What would help"),
        [(g["name"], str(g["width"] or ""), g["reason"], g.get("remedy") or "") for g in groups],
    )


def _heat_maps(filter_sums: Mapping[str, Tensor]) -> Iterable[str]:
    from matplotlib.image import imsave

    yield (
        "<p>The sum of |w| for each output channel K (rows) and input channel C (columns), from dark (small) to yellow "
        '(the layer\'s largest). White is zero. Wide layers are sampled.</p><div class="maps">'
    )
    for name, sums in filter_sums.items():
        picture = image(partial(imsave, arr=heat_map(sums)), name)
        yield f"<figure>{picture}<figcaption>{escape(name)}<span>{shape(sums.shape)}</span></figcaption></figure>"
    yield "</div>"
