"""Copies of a model with one group pruned at a time, to see which groups it can spare."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from prune_kit.engine import Engine
from prune_kit.model.copying import plain_copy
from prune_kit.model.example import Example
from prune_kit.model.naming import named_tensors
from prune_kit.options import Options, check_number
from prune_kit.planning.channels import ChannelPruning
from prune_kit.surgery.masks import ChannelMasks


class MaskedGroups:
    """Yields (group name, fraction removed, masked copy). `options` are the pruner's, with no target."""

    def __init__(self, model: nn.Module, example_inputs: Any, fractions: Sequence[float], **options: Any) -> None:
        for fraction in fractions:
            check_number("fractions", fraction, lambda value: 0 < value < 1, "the fraction removed, between 0 and 1")
        parsed = Options.parse(options | {"sparsity": 0.0})
        engine = Engine(model, Example.of(example_inputs), parsed)
        channels = ChannelPruning(engine.analysis, parsed, {})
        with torch.no_grad():
            self._order = channels.removal_order(engine.scorer.criterion(False), engine.scorer.inputs())
        self._model, self._graph, self._fractions = model, channels.graph, fractions

    def __len__(self) -> int:
        return len(self._graph.groups) * len(self._fractions)

    def __iter__(self) -> Iterator[tuple[str, float, nn.Module]]:
        masks = ChannelMasks(self._graph)
        for group in self._graph.groups:
            for fraction in self._fractions:
                count = min(round(len(group.units) * fraction), len(group.units) - 1)
                keep = np.ones(len(self._order), dtype=bool)
                keep[self._order[group.units.start :][:count]] = False
                masked = plain_copy(self._model)
                masks.apply_once(named_tensors(masked), keep)
                yield group.name, count / len(group.units), masked
