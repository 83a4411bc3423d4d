"""From a model and its options to an Analysis and a Strategy. Both check what they can, and change nothing."""

from __future__ import annotations

import torch
from torch import nn
from tqdm.auto import tqdm

from prune_kit.compat.fsdp import sharded_modules
from prune_kit.model.checks import check_model
from prune_kit.model.copying import device_of, plain_copy
from prune_kit.model.example import Example
from prune_kit.options import Options
from prune_kit.planning.analysis import Analysis
from prune_kit.planning.channels import ChannelPruning
from prune_kit.planning.mixed import MixedPruning
from prune_kit.planning.strategy import Strategy
from prune_kit.planning.weights import WeightPruning


def analysis_for(model: nn.Module, example: Example, options: Options) -> Analysis:
    check_model(model)
    if not (example.args or example.kwargs) and (options.granularity == "channel" or options.keep_macs):
        raise ValueError("example_inputs is needed to find coupled channels and to count MACs.")
    if sharded_modules(model):
        if options.calibrated_dimensions:
            raise ValueError(f"{options.calibrated_dimensions[0]} needs calibration, which a sharded model can't have.")
        if options.speedup:
            raise ValueError("speedup can't be used with a sharded model. Give keep_macs instead.")
        model = plain_copy(model)  # gathered once, for the analysis
    return Analysis(model, example, options.ignore, options.portable)


def strategy_for(analysis: Analysis, options: Options) -> Strategy:
    """Raises ValueError if a counted target is out of reach."""
    limits = analysis.limits(options.limits)
    channels = MixedPruning if options.calibrated_dimensions else ChannelPruning
    kind = channels if options.granularity == "channel" else WeightPruning
    # A calibrated event leaves inference mode, and then writes to the masks.
    with torch.inference_mode(False), tqdm(bar_format="Analysing the model…", leave=False, disable=None):
        strategy: Strategy = kind(analysis, options, limits)
        strategy.masks(device_of(analysis.model))
    return strategy
