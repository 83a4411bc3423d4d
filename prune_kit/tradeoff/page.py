"""A search's result as one HTML page."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from html import escape
from typing import TYPE_CHECKING

from prune_kit.reporting import markup
from prune_kit.reporting.figures import ACCENT, KEPT, blank_figure
from prune_kit.tradeoff.result import INT8, PRUNED, RESIZED, Found

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def search_page(found: Found, title: str, answers: Sequence[str] = ()) -> str:
    """`answers` are further parts, about the chosen model."""
    header, *rows = found.rows()
    parts = [
        f"<p><strong>{escape(found.verdict)}</strong></p>",
        markup.image(partial(tradeoff_figure(found).savefig, dpi=150), f"{found.metric_name} against speed"),
        markup.table(header, rows),
        *(f"<p>{escape(note)}</p>" for note in found.notes),
        "<p>Each speed was measured against the dense model, with any resize inside the timing. The resize alone is "
        "the dense model on smaller images, with nothing pruned or trained. MACs are for one sample.</p>",
        *answers,
    ]
    return markup.document(title, parts)


def tradeoff_figure(found: Found) -> Figure:
    figure, dense = blank_figure(8, 4), found.points[0]
    axes = figure.subplots()
    # Hollow squares, since the best cut is often the resize alone, and both must show.
    for kind, style, colour, face, size in ((PRUNED, "o-", KEPT, KEPT, 5), (RESIZED, "s--", ACCENT, "none", 8)):
        if points := [point for point in found.points if point.kind == kind and point.metric is not None]:
            speeds, metrics = zip(*((point.speedup, point.metric) for point in (dense, *points)))
            axes.plot(speeds, metrics, style, color=colour, mfc=face, ms=size, label=kind)
    for point in found.points:
        if point.kind == INT8 and point.metric is not None:
            axes.plot(point.speedup, point.metric, "D", color="black", ms=5, label=INT8)
    axes.plot(found.best.speedup, found.best.metric or 0, "o", ms=15, mfc="none", color="black", label="chosen")
    if found.max_drop is not None and dense.metric is not None:
        axes.axhline(dense.metric - found.max_drop, color="grey", linestyle=":", label="largest drop allowed")
    axes.set_xlabel("measured speed, over the dense model's")
    axes.set_ylabel(found.metric_name, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
