"""What to tell a user whose target the protected widths put out of reach."""

from __future__ import annotations

from collections.abc import Sequence

from prune_kit.graph.groups import Protected
from prune_kit.graph.reasons import remedy_for

MOST_LISTED = 6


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
