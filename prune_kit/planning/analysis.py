"""A model's dimensions: all that can be narrowed in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from prune_kit.dimensions.dimension import Dimension, Specimen
from prune_kit.graph.tape import Tape
from prune_kit.graph.tracer import trace
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.naming import Pattern, tensors_matching
from prune_kit.model.samples import rows_of
from prune_kit.planning.channel_analysis import ChannelAnalysis, analyse
from prune_kit.portable.configs import Configs
from prune_kit.surgery.plan import Plan


class Analysis:
    """What a model can lose, whatever the target. Each dimension is found once, when it is first asked for.

    `ignored` names the tensors whose own channels stay whole.
    """

    def __init__(
        self, model: nn.Module, example: Example, ignore: Sequence[Pattern] = (), portable: bool = False
    ) -> None:
        self.model, self.example = model, example
        self.ignored = {name for pattern in ignore for name in tensors_matching(model, pattern, "ignore")}
        self._found: dict[type[Dimension], Dimension] = {}
        self._fixed_copies: dict[str, str] = {}
        self._saved_choice: Mapping[str, Any] = {}
        self.configs = Configs(model, self.small_example) if portable else None

    def limits(self, by_pattern: Mapping[Pattern, float]) -> dict[str, float]:
        """`max_sparsity` by tensor. A later pattern overrides an earlier one."""
        limits: dict[str, float] = {}
        for pattern, limit in by_pattern.items():
            limits |= dict.fromkeys(tensors_matching(self.model, pattern, "max_sparsity"), limit)
        return limits

    @cached_property
    def channels(self) -> ChannelAnalysis:
        found = analyse(self.model, self.example, self.ignored, self._fixed_copies)
        if self.configs is None:
            return found
        graph = self.configs.restricted(self.model, found.graph)
        return replace(found, graph=graph, protected=graph.protected[len(found.graph.protected) :] + found.protected)

    def follow_saved(self, masks: Mapping[str, Any]) -> bool:
        """Make room for the saved cuts that only an earlier release makes. Returns whether there are any."""
        self._saved_choice = masks.get("choice") or {}
        admitted = [self._admit(one) for one in self._found.values()]
        return self._follow_saved_heads(masks.get("groups", {})) or any(admitted)

    def _admit(self, dimension: Dimension) -> bool:
        saved = self._saved_choice.get(dimension.state_key)
        return bool(saved) and dimension.admit(saved)

    def _follow_saved_heads(self, groups: Mapping[str, int]) -> bool:
        """A state of format 1 or 2 has cut key-value heads where query heads now go. Returns whether it has."""
        found = self.channels.query_heads if groups else {}
        others = [name for name, group in found.items() if groups.get(group.name, len(group.units)) != len(group.units)]
        if others:
            self._fixed_copies |= dict.fromkeys(others, "the saved state cuts their key-value heads instead")
            del self.channels
        return bool(others)

    def described(self, plan: Plan) -> Plan:
        """With portable=True, the plan also notes the config that gives its result."""
        return self.configs.described(plan) if self.configs else plan

    def check_described(self, model: nn.Module, plan: Plan) -> None:
        if self.configs:
            self.configs.check(model, plan)

    @cached_property
    def small_example(self) -> Example:
        """Two samples of the example, which are cheaper to trace, or all if the model needs that batch size."""
        with suppress(Exception):  # the user's forward can raise anything
            (small := rows_of(self.example, slice(2))).run(scratch_copy(self.model))
            return small
        trace(self.model, self.example)  # says what is wrong, if the example itself doesn't run
        return self.example

    @cached_property
    def _tape(self) -> Tape:
        return Tape(scratch_copy(self.model), self.small_example)

    def dimension(self, kind: type[Dimension], limits: Mapping[str, float]) -> Dimension:
        if kind not in self._found:
            self._found[kind] = kind(
                Specimen(self.model, self.small_example, self._tape, self.ignored, limits, self.configs)
            )
            self._admit(self._found[kind])
        return self._found[kind]
