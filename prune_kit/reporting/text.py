"""Numbers and tables as plain text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from prune_kit.dimensions import KINDS
from prune_kit.tasks.drift import describe_drift, describe_tasks


def count(value: float, unit: str = "") -> str:
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.2f} {prefix}{unit}"
    return f"{value:.0f} {unit}".strip()


def shape(sizes: Sequence[int]) -> str:
    return " × ".join(map(str, sizes))


def costs_of(summary: Mapping[str, Any]) -> dict[str, Mapping[str, float]]:
    """The summary's "params", and its "macs" for one sample."""
    macs = {key: value / summary.get("samples", 1) for key, value in summary["macs"].items()}
    return {"macs": macs, "params": summary["params"]}


def reason(entry: Mapping[str, Any]) -> str:
    """Why something stays whole, and what would help."""
    return f"{entry['reason']}. Remedy: {entry['remedy']}" if entry.get("remedy") else entry["reason"]


def describe_costs(summary: Mapping[str, Any]) -> str:
    costs = [(name, costs_of(summary)[key]) for name, key in (("MACs", "macs"), ("parameters", "params"))]
    kept = [
        f"{cost['kept'] / cost['dense']:.0%} of {count(cost['dense'])} {name}" for name, cost in costs if cost["dense"]
    ]
    what = "channels" if summary["granularity"] == "channel" else "weights"
    gone = f", and removed {summary['sparsity']:.0%} of the {what} that can go" if summary["sparsity"] else ""
    return f"Kept {' and '.join(kept)}{gone}."


def describe_cut(summary: Mapping[str, Any], *, trains_on: bool = True) -> list[str]:
    """What went besides widths, and what the cut cost, as sentences. `trains_on` says that training may follow."""
    lines = [line for kind in KINDS if (entry := summary.get(kind.key)) and (line := kind.describe(entry))]
    if layers := [layer["name"] for layer in summary.get("unconvertible", ())]:
        listed = ", ".join(layers[:8]) + ", …" * (len(layers) > 8)
        lines.append(f"torch.sparse can't convert {len(layers)} of the 2:4 layers: {listed}.")
    if summary.get("speedup"):
        lines.append(f"It was measured at {summary['speedup']:.2f}× the dense model's speed.")
    if summary.get("drift"):
        when = " That is right after the cut, before any further training." * trains_on
        lines += [*describe_tasks(summary["drift"]), describe_drift(summary["drift"]) + when]
    return lines


def columns(rows: Sequence[Sequence[str]], align: str) -> str:
    """`align` has one < or > for each column."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows)]
    lines = ("   ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def format_groups(summary: Mapping[str, Any]) -> str:
    rows: list[Sequence[str]] = [("Group", "Layers", "Channels", "Minimum", "MACs", "Parameters")]
    for group in summary["groups"]:
        sizes = (len(group["layers"]), group["width"], group["minimum"])
        rows.append((group["name"], *map(str, sizes), f"{group['macs_share']:.1%}", f"{group['params_share']:.1%}"))
    lines = [columns(rows, "<>>>>>"), "A layer counts for both its input and its output group, so shares overlap.", ""]
    lines = lines if summary["groups"] else []
    for kind in KINDS:
        if (entry := summary.get(kind.key)) and (reach := kind.describe_reach(entry)):
            lines += [reach if isinstance(reach, str) else columns(reach, "<<"), ""]
    if protected := [(group["name"], str(group["width"] or ""), reason(group)) for group in summary["protected"]]:
        lines += [columns([("Protected", "Channels", "Reason"), *protected], "<><"), ""]
    totals = [("", "Dense", "Minimum", "Reachable")]
    for label, key in (("MACs", "macs"), ("Parameters", "params")):
        dense, minimum = costs_of(summary)[key]["dense"], costs_of(summary)[key]["minimum"]
        reachable = math.ceil(minimum / max(dense, 1) * 1e4) / 1e4
        totals.append((label, count(dense), count(minimum), f"keep_{key}={reachable:.4f}"))
    return "\n".join([*lines, columns(totals, "<>>>")])


def format_sensitivity(result: Mapping[str, Any]) -> str:
    rows = [("Group", *(f"{fraction:.0%} removed" for fraction in result["fractions"]))]
    rows += [(group["name"], *(f"{value:.4f}" for value in group["values"])) for group in result["groups"]]
    table = columns(rows, "<" + ">" * len(result["fractions"]))
    return f"{table}\n{result['metric']} with nothing removed: {result['baseline']:.4f}"
