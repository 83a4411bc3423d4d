"""Pruning in one call."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from prune_kit.model.copying import Model
from prune_kit.planning.advice import NEEDS_TRAINING
from prune_kit.pruner import pruned_copy
from prune_kit.reporting.text import describe_costs, describe_cut


def prune(
    model: Model, example_inputs: Any, calibration: Iterable[Any] | None = None, *, verbose: bool = True, **options: Any
) -> Model:
    """Prune in one shot: return a smaller copy, and leave `model` alone.

    `calibration` is an iterable of input batches or a DataLoader. With it, the weights that stay are refitted,
    and then trained to follow the dense model. `verbose` prints what was cut, and what that cost.
    """
    if not isinstance(verbose, bool):
        raise TypeError(f"verbose must be True or False; got {verbose!r}.")
    engine = pruned_copy(model, example_inputs, calibration, **options)
    if calibration is None and engine.options.fraction_kept < 1:
        warnings.warn(f"{NEEDS_TRAINING} Pass calibration=loader to avoid that.", stacklevel=2)
    if engine.was_interrupted:
        warnings.warn(
            "The recovery was interrupted, so the model is in the best state that it had reached.", stacklevel=2
        )
    if verbose:
        summary = engine.summary()
        print(describe_costs(summary), *describe_cut(summary, trains_on=False), sep="\n")
    return engine.model  # type: ignore[return-value]
