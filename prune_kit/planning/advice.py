"""What a cut cost, in words, and what would help."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from prune_kit.options import DIMENSIONS, Options
from prune_kit.tasks.drift import describe_drift

NEEDS_TRAINING = "The cut had no calibration data, so nothing made up for it: the result needs training before use."
UNJUDGED = (
    "Nothing can be said of what the cut cost, since the model has no float output to compare with the dense one's. "
    "Score the result before use, or have the model return its logits."
)


def drift_warning(drift: Mapping[str, Any] | None, options: Options) -> str | None:
    """The warning to give if a calibrated cut has moved the outputs too far."""
    if drift is None:
        return UNJUDGED
    if not any(output["is_poor"] for output in drift["outputs"]):
        return None
    remedies = ["a milder target", "more calibration data"]
    remedies += ["effort='thorough'"] if options.recover is None else ["more steps for `recover`"]
    if options.granularity == "channel" and options.dimensions != DIMENSIONS:
        remedies.insert(0, "dimensions='all'")
    return (
        f"Pruning changed the model a lot. {describe_drift(drift)} "
        f"Fine-tune the result, or try {', '.join(remedies[:-1])} or {remedies[-1]}."
    )
