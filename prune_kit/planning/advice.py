"""What a cut cost, in words, and what would help."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from prune_kit.options import DIMENSIONS, Options

LOW_AGREEMENT, LARGE_ERROR = 0.8, 0.3
NEEDS_TRAINING = "The cut had no calibration data, so nothing made up for it: the result needs training before use."


def describe_drift(drift: Mapping[str, Any]) -> str:
    where = f"{drift['samples']} {'held-out' if drift['held_out'] else 'calibration'} sample"
    where += "s" * (drift["samples"] != 1)
    moved = f"the outputs moved by {drift['relative_error']:.1%} of their spread"
    if drift["agreement"] is None:
        return f"On {where}, {moved}."
    return f"On {where}, {drift['agreement']:.1%} keep the dense model's top class, and {moved}."


def drift_warning(drift: Mapping[str, Any], options: Options) -> str | None:
    if drift["relative_error"] <= LARGE_ERROR if drift["agreement"] is None else drift["agreement"] >= LOW_AGREEMENT:
        return None
    remedies = ["a milder target", "more calibration data", "more steps for `recover`"]
    if options.granularity == "channel" and options.dimensions != DIMENSIONS:
        remedies.insert(0, "dimensions='all'")
    return (
        f"Pruning changed the model a lot. {describe_drift(drift)} "
        f"Fine-tune the result, or try {', '.join(remedies[:-1])} or {remedies[-1]}."
    )
