"""Lay a run out as one HTML page that loads nothing from elsewhere."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from html import escape
from importlib.resources import files
from typing import Any

from torch import Tensor

from prune_kit.reporting.figures import heat_map, ramp_figure, widths_figure
from prune_kit.reporting.text import count, describe_cut, shape


def render(
    title: str, summary: Mapping[str, Any], filter_sums: Mapping[str, Tensor], history: Sequence[Mapping[str, Any]]
) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{escape(title)}</title><style>{style}</style><h1>{escape(title)}</h1>",
        *_overview(summary),
        "<h2>Widths per layer</h2>" if summary["granularity"] == "channel" else "<h2>Weights per layer</h2>",
        *_layers(summary),
        "<h2>Metrics against the ramp</h2>",
        _image(ramp_figure(history).savefig, "Metrics by epoch") if history else "<p>No epochs were recorded.</p>",
        "<h2>Left whole, and why</h2>",
        _protected(summary["protected"]),
        "<h2>Filter sums</h2>",
        *_heat_maps(filter_sums),
        "</html>",
    ]
    return "\n".join(parts)


def _overview(summary: Mapping[str, Any]) -> Iterable[str]:
    notes = [f"Granularity {summary['granularity']}, {summary['sparsity']:.1%} pruned."]
    if summary["progress"] < 1:
        notes.append(f"The target has not been reached: the ramp stands at {summary['progress']:.0%}.")
    if summary["granularity"] != "channel":
        notes.append("The layers keep their shapes: zeros alone make nothing faster.")
    yield f"<p>{escape(' '.join(notes + describe_cut(summary)))}</p>"
    rows = [
        (label, count(cost["dense"]), count(cost["kept"]), f"{cost['kept'] / max(cost['dense'], 1):.1%}")
        for label, cost in (("Parameters", summary["params"]), ("MACs", summary["macs"]))
    ]
    yield _table(("", "Dense", "Kept", "Share kept"), rows)


def _layers(summary: Mapping[str, Any]) -> Iterable[str]:
    yield _image(partial(widths_figure(summary).savefig, dpi=150), "What each layer keeps")
    rows = [
        (layer["name"], shape(layer["shape"]), shape(layer["kept_shape"]), f"{layer['sparsity']:.1%}")
        for layer in summary["layers"]
    ]
    table = _table(("Layer", "Dense shape", "Kept shape", "Weights pruned"), rows)
    yield f"<details><summary>All {len(rows)} layers as a table</summary>{table}</details>"


def _protected(groups: Sequence[Mapping[str, Any]]) -> str:
    if not groups:
        return "<p>Nothing was protected.</p>"
    return _table(("Group", "Channels", "Reason"), [(g["name"], str(g["width"] or ""), g["reason"]) for g in groups])


def _heat_maps(filter_sums: Mapping[str, Tensor]) -> Iterable[str]:
    from matplotlib.image import imsave

    yield (
        "<p>The sum of |w| for each output channel K (rows) and input channel C (columns), from dark (small) to yellow "
        '(the layer\'s largest). White is zero. Wide layers are sampled.</p><div class="maps">'
    )
    for name, sums in filter_sums.items():
        picture = _image(partial(imsave, arr=heat_map(sums)), name)
        yield f"<figure>{picture}<figcaption>{escape(name)}<span>{shape(sums.shape)}</span></figcaption></figure>"
    yield "</div>"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + row("th", header) + "".join(row("td", cells) for cells in rows) + "</table>"


def _image(save: Callable[..., object], description: str) -> str:
    buffer = io.BytesIO()
    save(buffer, format="png")
    return (
        f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
    )
