"""What to tell a user about the widths that stay whole, above all when they put the target out of reach."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from prune_kit.graph.groups import Protected
from prune_kit.graph.reasons import remedy_for

MOST_LISTED = 6


def with_remedies(protected: Sequence[Protected]) -> list[dict[str, Any]]:
    return [asdict(entry) | {"layers": list(entry.layers), "remedy": remedy_for(entry.reason)} for entry in protected]


def costliest(protected: Sequence[Protected], macs: int) -> str:
    """A line for each width, or for all that stay whole for one cause, with the costliest first."""
    by_cause: dict[str, list[Protected]] = {}
    for entry in sorted(protected, key=lambda entry: -entry.macs):
        by_cause.setdefault("".join(letter for letter in entry.reason if not letter.isdigit()), []).append(entry)
    lines = []
    for entries in sorted(by_cause.values(), key=lambda entries: -sum(entry.macs for entry in entries))[:MOST_LISTED]:
        first, share = entries[0], min(1, sum(entry.macs for entry in entries) / max(macs, 1))
        others = f" and {len(entries) - 1} more" * (len(entries) > 1)
        cost = f" (in layers with {share:.0%} of the MACs)" * (share >= 0.005)
        lines.append(f"\n  {first.name}{others}{cost}: {first.reason}. Remedy: {remedy_for(first.reason)}.")
    return "".join(lines)
