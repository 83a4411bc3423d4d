"""Whether a pruner can go on from a saved state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from prune_kit.options import DIMENSIONS, TARGETS, WIDTHS, Options
from prune_kit.storage.models import check_format

FIRST_WITH_ALL_DIMENSIONS = 3  # a format version


def resumed_progress(state: Mapping[str, Any], options: Options, shapes: Mapping[str, Sequence[int]]) -> float:
    """How far towards the target in `options` the state is. Raises if it is for other options or other `shapes`."""
    check_format(state, "The pruner's state")
    saved, now = state["options"], options.describe()
    if saved["granularity"] != now["granularity"]:
        raise ValueError(f"The state was saved with granularity={saved['granularity']!r}, not {now['granularity']!r}.")
    if saved.get("portable", False) != now["portable"] and state["progress"]:
        raise ValueError(f"The state was saved with portable={not now['portable']}, so use that again.")
    before = [name for name in saved.get("dimensions", ()) if name not in WIDTHS]
    # The "all" of an earlier release had fewer dimensions.
    was_all = state["format_version"] < FIRST_WITH_ALL_DIMENSIONS and options.dimensions == DIMENSIONS
    if before != options.calibrated_dimensions and not (was_all and before):
        raise ValueError(
            f"The state was saved with dimensions={saved.get('dimensions', list(WIDTHS))}, so use those again."
        )
    if before and state["progress"] and any(saved[name] != now[name] for name in TARGETS):
        raise ValueError(f"The saved run has planned its {' and '.join(before)}, so its target can't change.")
    if odd := [name for name in {**shapes, **state["shapes"]} if shapes.get(name) != state["shapes"].get(name)]:
        raise ValueError(f"The state was saved for another model: {odd[0]} is missing or has another shape.")
    progress = options.progress_after(saved, state["progress"])
    if state["shrunk"] and progress < 1:
        raise ValueError("The saved model had already shrunk in place, so its target can't change. Prune it anew.")
    return progress
