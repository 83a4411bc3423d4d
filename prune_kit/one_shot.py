"""Pruning in one call."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from prune_kit.model.copying import Model
from prune_kit.options.signatures import TargetAndCutOptions, shows_options
from prune_kit.planning.advice import NEEDS_TRAINING
from prune_kit.pruner import pruned_copy
from prune_kit.reporting.text import describe_costs, describe_cut


@shows_options(TargetAndCutOptions)
def prune(
    model: Model,
    example_inputs: Any,
    calibration: Iterable[Any] | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    verbose: bool = True,
    **options: Unpack[TargetAndCutOptions],
) -> Model:
    """Prune a copy of a model to one target, in one shot.

    Args:
        model: The dense model. It is left alone.
        example_inputs: One input of the forward: a tensor, a tuple of arguments or a dict.
        calibration: Input batches or a DataLoader. It needs no labels. With it, the weights that stay are refitted,
            and then trained to follow the dense model.
        example_kwargs: Further keyword arguments of the forward.
        verbose: Print what was cut and what that cost, to stderr like the progress bars.
        **options: The shared options, which docs/options.md describes.

    Returns:
        The smaller model, of the same class as `model`.

    Raises:
        ValueError: If an option is invalid, the target is out of reach, or a dimension needs `calibration`.
        TypeError: If an option is unknown, or has the wrong type.

    Example:
        >>> import prune_kit, torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
        >>> inputs = torch.randn(256, 8)
        >>> small = prune_kit.prune(model, inputs[:2], [inputs], keep_macs=0.5, effort="quick", verbose=False)
        >>> small[0].out_features
        32
    """
    if not isinstance(verbose, bool):
        raise TypeError(f"verbose must be True or False; got {verbose!r}.")
    engine = pruned_copy(model, example_inputs, calibration, example_kwargs, **options)
    if calibration is None and engine.options.fraction_kept < 1:
        warnings.warn(f"{NEEDS_TRAINING} Pass calibration=loader to avoid that.", stacklevel=2)
    if engine.was_interrupted:
        warnings.warn(
            "The recovery was interrupted, so the model is in the best state that it had reached.", stacklevel=2
        )
    if verbose:
        summary = engine.summary()
        print(describe_costs(summary), *describe_cut(summary, trains_on=False), sep="\n", file=sys.stderr)
    return engine.model  # type: ignore[return-value]
