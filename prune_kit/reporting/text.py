"""Numbers and tables as plain text."""

from collections.abc import Sequence


def count(value: float, unit: str = "") -> str:
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.2f} {prefix}{unit}"
    return f"{value:.0f} {unit}".strip()


def columns(rows: Sequence[Sequence[str]], align: str) -> str:
    """`align` has one < or > for each column."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows)]
    lines = ("   ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
