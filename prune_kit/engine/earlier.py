"""A target that only an earlier release reaches. A Pruner is built before it can know whether it resumes such a run."""

from __future__ import annotations

import warnings
from contextlib import suppress

from torch import nn

from prune_kit.dimensions import KINDS
from prune_kit.engine.core import Engine
from prune_kit.engine.preparing import analysis_for
from prune_kit.model.example import Example
from prune_kit.options import Options
from prune_kit.planning.analysis import Analysis


def engine_that_may_resume(model: nn.Module, example: Example, options: Options) -> Engine:
    """A target that is out of reach is refused at once, unless a saved run can have had it.

    The engine then waits for that run's state, and refuses to prune or to let an optimizer step without it.
    """
    analysis = analysis_for(model, example, options)

    def checked() -> Engine:
        (engine := Engine(model, example, options, analysis)).time_ahead()
        return engine

    try:
        return checked()
    except ValueError as refusal:
        waiting = None
        with suppress(ValueError):
            waiting = checked() if _admit_earlier_cuts(analysis, options) else None
        if waiting is None:
            raise
        waiting.refusal = f"{refusal}\nOnly a run that an earlier release began can go on, after load_state_dict."
    warnings.warn(waiting.refusal, stacklevel=1)
    return waiting


def _admit_earlier_cuts(analysis: Analysis, options: Options) -> bool:
    """Follow a state that has made every cut which a new run refuses. Returns whether the model has any."""
    if options.portable:  # no earlier release made a portable cut
        return False
    limits = analysis.limits(options.limits)
    choice = {
        kind.state_key: analysis.dimension(kind, limits).admissible
        for kind in KINDS
        if kind.option in options.dimensions
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The saved run has removed")
        return analysis.follow_saved({"choice": choice})
