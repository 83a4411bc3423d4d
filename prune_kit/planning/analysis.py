"""A model's dimensions: all that can be narrowed in it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from torch import nn

from prune_kit.model.example import Example
from prune_kit.model.naming import Pattern, tensors_matching
from prune_kit.planning.channel_analysis import ChannelAnalysis, analyse


class Analysis:
    """What a model can lose, whatever the target. Each dimension is found once, when it is first asked for.

    `ignored` names the tensors whose own channels stay whole.
    """

    def __init__(self, model: nn.Module, example: Example, ignore: Sequence[Pattern] = ()) -> None:
        self.model, self.example = model, example
        self.ignored = {name for pattern in ignore for name in tensors_matching(model, pattern, "ignore")}

    @cached_property
    def channels(self) -> ChannelAnalysis:
        return analyse(self.model, self.example, self.ignored)
