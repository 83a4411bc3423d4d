"""Several runs, side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from prune_kit.reporting.figures import PLOTTED_METRICS, blank_figure, metric_names
from prune_kit.reporting.markup import document, image, table
from prune_kit.reporting.text import costs_of, count, describe_cut

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Run(NamedTuple):
    summary: Mapping[str, Any]
    filter_sums: Mapping[str, Tensor]
    history: Sequence[Mapping[str, Any]]

    @property
    def last(self) -> Mapping[str, Any]:
        return self.history[-1] if self.history else {"epoch": None, "metrics": {}}


def render_comparison(title: str, runs: Mapping[str, Run]) -> str:
    control = _control(runs)
    verdict = (
        f"Changes are against {control}, which cut nothing, for the runs that trained as many epochs."
        if control
        else "None of these runs is dense, so they don't tell what pruning cost. Add the same run at keep_macs=1."
    )
    parts = [f"<p>{escape(verdict)}</p>", table(("", *runs), _rows(runs, control))]
    if zeroed := [name for name, run in runs.items() if run.summary["granularity"] != "channel"]:
        parts.append(
            f"<p>In {escape(', '.join(zeroed))}, the layers keep their shapes: zeros alone make nothing faster.</p>"
        )
    if _metric_names(runs):
        parts += ["<h2>Metrics by epoch</h2>", image(partial(_figure(runs).savefig, dpi=150), "Metrics by epoch")]
    if notes := [(name, " ".join(lines)) for name, run in runs.items() if (lines := describe_cut(run.summary))]:
        parts += ["<h2>The cuts</h2>", table(("Run", ""), notes)]
    return document(title, parts)


def _control(runs: Mapping[str, Run]) -> str | None:
    """The name of a control run, which reached its target with nothing cut. A run still before its cut is not one."""
    for name, run in runs.items():
        costs = run.summary["macs"], run.summary["params"]
        if run.history and run.summary["progress"] == 1 and all(cost["kept"] == cost["dense"] for cost in costs):
            return name
    return None


def _rows(runs: Mapping[str, Run], control: str | None) -> list[Sequence[str]]:
    summaries = [run.summary for run in runs.values()]
    rows: list[Sequence[str]] = [
        ("Granularity", *(summary["granularity"] for summary in summaries)),
        ("On target", *("yes" if one["progress"] == 1 else f"no, {one['progress']:.0%} there" for one in summaries)),
        ("Epoch", *(str(run.last["epoch"]) if run.history else "-" for run in runs.values())),
    ]
    for label, key in (("Parameters", "params"), ("MACs", "macs")):
        costs = [costs_of(summary)[key] for summary in summaries]
        rows.append((label, *(f"{count(cost['kept'])} ({cost['kept'] / max(cost['dense'], 1):.0%})" for cost in costs)))
    if any(summary.get("speedup") for summary in summaries):
        rows.append(("Measured speed-up", *(f"{s['speedup']:.2f}×" if s.get("speedup") else "-" for s in summaries)))
    dense = runs[control] if control else None
    return rows + [(name, *(_score(run, name, dense) for run in runs.values())) for name in _metric_names(runs)]


def _score(run: Run, metric: str, dense: Run | None) -> str:
    if (value := run.last["metrics"].get(metric)) is None:
        return "-"
    if dense is None or dense is run or dense.last["epoch"] != run.last["epoch"] or metric not in dense.last["metrics"]:
        return f"{value:.4f}"
    return f"{value:.4f} ({value - dense.last['metrics'][metric]:+.4f})"


def _metric_names(runs: Mapping[str, Run]) -> list[str]:
    return metric_names(row for run in runs.values() for row in run.history)


def _figure(runs: Mapping[str, Run]) -> Figure:
    names, figure = _metric_names(runs)[:PLOTTED_METRICS], blank_figure(10, 3.5)
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0]):
        for run in runs.values():
            rows = [row for row in run.history if name in row["metrics"]]
            axes.plot([row["epoch"] for row in rows], [row["metrics"][name] for row in rows], ".-")
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("epoch")
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(axes.lines, list(runs), loc="outside lower center", ncols=3, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
