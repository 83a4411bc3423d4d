"""What each dimension offers, and what a combination of them costs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from prune_kit.dimensions import KINDS, PORTABLE
from prune_kit.dimensions.dimension import Dimension, Level
from prune_kit.dimensions.scope import Refusal, Trial
from prune_kit.graph.groups import Protected
from prune_kit.graph.tracer import trace
from prune_kit.model.copying import device_of, scratch_copy
from prune_kit.model.layers import find_layers
from prune_kit.model.naming import is_within, named_tensors
from prune_kit.options import TARGETS, Options
from prune_kit.planning.analysis import Analysis
from prune_kit.planning.channels import DEFAULT_ROUNDINGS, ChannelPruning
from prune_kit.planning.costs import Cost, LinearCost, TensorCost, channel_count, mac_cost, parameter_counts
from prune_kit.recovery.repair import Cut
from prune_kit.surgery.equivalence import ShrinkError, plan_fault
from prune_kit.surgery.masks import ChannelMasks
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.slicing import slicing


class Choice(NamedTuple):
    """The level of each dimension that is cut, by its key, and the units that each group keeps. None is all."""

    levels: frozenset[tuple[str, Level]] = frozenset()
    kept: tuple[int, ...] | None = None

    def level(self, dimension: Dimension) -> Level:
        return dict(self.levels).get(dimension.key)

    def at(self, dimension: Dimension, level: Level) -> Choice:
        levels = dict(self.levels) | {dimension.key: level}
        return self._replace(levels=frozenset(pair for pair in levels.items() if pair[1] is not None))


class Dimensions:
    """All that `options` allow to be cut, and the one place where a choice becomes edits and masks.

    `asked` has each dimension that was looked for, and `offered` those that have a level. `widths` is None where no
    channel or head can go.
    """

    def __init__(self, analysis: Analysis, options: Options, limits: Mapping[str, float]) -> None:
        self.analysis, self.options = analysis, options
        self.protected: list[Protected] = []
        self.asked: list[Dimension] = []
        counts_weights = (target := options.target[0]) in ("keep_params", "sparsity")
        for kind in KINDS:
            # A dimension that is asked for alone is cut alone.
            if kind.option not in options.dimensions or (kind.is_free and len(options.dimensions) == 1):
                continue
            if options.portable and kind not in PORTABLE:
                why = "portable=True, and no config describes it"
                self.protected += [] if kind.is_free else [Protected(kind.option, (), 0, why)]
            elif kind.removes_weights or not counts_weights:
                self.asked.append(analysis.dimension(PORTABLE[kind] if options.portable else kind, limits))
                self.protected += self.asked[-1].protected
            elif not kind.is_free:
                self.protected.append(Protected(kind.option, (), 0, f"it does nothing for {target}"))
        self.offered = [one for one in self.asked if one.deepest is not None]
        self._runs: dict[Choice, bool] = {}
        self._deepest = Choice()
        for one in sorted(self.offered, key=lambda one: not one.is_baseline):
            if self.runs(deeper := self._deepest.at(one, one.deepest)):
                self._deepest = deeper
        self.widths = self._widths(limits) if options.cuts_widths else None
        self.protected_widths = analysis.channels.protected if options.cuts_widths else []
        if not self.widths and all(one.is_free for one in self.offered):
            whole = self.protected + self.protected_widths
            reasons = "".join(f"\n  {entry.name}: {entry.reason}" for entry in whole[:8])
            raise ValueError(f"The model has nothing to prune among {', '.join(options.dimensions)}.{reasons}")

    def _widths(self, limits: Mapping[str, float]) -> ChannelPruning | None:
        """Widths need not reach the target alone. Where they can't, they get the finest rounding."""
        no_target = dict.fromkeys(TARGETS) | {
            "sparsity": 0.0,
            "runtime": "eager",
            # Whole layers are coarse, and one odd width for all that are left would be slow.
            "round_to": self.options.round_to or (DEFAULT_ROUNDINGS[0] if self.options.portable else 1),
        }
        for options in (self.options, replace(self.options, **no_target)):  # type: ignore[arg-type]
            with suppress(ValueError):
                return ChannelPruning(self.analysis, options, limits)
        return None

    def chosen(self, choice: Choice) -> list[tuple[Dimension, Level]]:
        return [(one, level) for one in self.offered if (level := choice.level(one)) is not None]

    def runs(self, choice: Choice) -> bool:
        """A trial has proved each level alone. Together, two may make a map too small for the model's own code."""
        live = Choice(frozenset((one.key, level) for one, level in self.chosen(choice) if one.is_live))
        if len(live.levels) > 1 and live not in self._runs:
            try:
                self._trial.tape(self.live(live))
                self._runs[live] = True
            except Refusal:
                self._runs[live] = False
        return self._runs.get(live, True)

    @cached_property
    def _trial(self) -> Trial:
        return Trial(self.analysis.model, self.analysis.small_example)

    def live(self, choice: Choice) -> Plan:
        """The edits that no mask can stand for."""
        return sum((one.plan(level) for one, level in self.chosen(choice) if one.is_live), Plan())

    def masking(self, choice: Choice) -> Plan:
        """The edits that the live model gets in addition to its masks."""
        return sum((one.bypass(level) for one, level in self.chosen(choice)), self.live(choice))

    def removal(self, choice: Choice) -> Plan:
        """The edits that take away what `zeroed` has masked."""
        return sum((one.plan(level) for one, level in self.chosen(choice) if one.zeroed(level)), Plan())

    def skipping(self, choice: Choice) -> Plan:
        """The edits that wait for the shrink, since they change no output of the masked model."""
        plan = Plan()
        for one, level in self.chosen(choice):
            if not one.is_live:
                plan += one.plan(level).outside(plan.removed)
        return plan

    def structure(self, choice: Choice) -> Plan:
        return self.live(choice) + self.skipping(choice)

    def zeroed(self, choice: Choice) -> list[str]:
        return list(dict.fromkeys(name for one, level in self.chosen(choice) for name in one.zeroed(level)))

    def cut(self, choice: Choice, keep: np.ndarray | None, model: nn.Module) -> Cut:
        """For a full-size `model`. `keep` says which units stay, if any go."""
        device, tensors, narrowing = device_of(model), named_tensors(model), Plan()
        masks = [
            (name, torch.zeros([1] * tensors[name].ndim, dtype=torch.bool, device=device))
            for name in self.zeroed(choice)
        ]
        if self.widths and keep is not None:
            narrowing, layout = slicing(self.widths.graph, keep, model), self._layout
            masks += zip(layout.names, layout.views(layout.flat(keep).to(device)))
        bypassed = [edit.name for one, level in self.chosen(choice) for edit in one.bypass(level).edits]
        return Cut(masks, self.live(choice), self.removal(choice), narrowing, bypassed)

    @cached_property
    def _layout(self) -> ChannelMasks:
        assert self.widths is not None
        return ChannelMasks(self.widths.graph)

    def shrinking(self, choice: Choice) -> Plan:
        """What is left to do to the masked model, with the units that `widths` now keeps."""
        return self.analysis.described((self.widths.narrowing() if self.widths else Plan()) + self.skipping(choice))

    def check_shrink(self, choice: Choice, model: nn.Module) -> None:
        """Raise if `shrinking` would not give what the masked `model` computes."""

        def mask(tensors: Mapping[str, torch.Tensor]) -> None:
            for name in self.zeroed(choice):
                tensors[name].detach().zero_()

        if self.widths:
            self.widths.check_narrowing(model)
        plan = self.skipping(choice)
        if plan.edits and (fault := plan_fault(model, plan, mask, self.analysis.example, [])):
            raise ShrinkError(fault, "Add that block to `ignore`.")
        self.analysis.check_described(model, self.shrinking(choice))

    def gone_groups(self, choice: Choice) -> np.ndarray:
        """Which groups lie inside the branches that go."""
        assert self.widths is not None
        gone = self.removal(choice).removed
        return np.array([all(is_within(name, gone) for name in group.layers) for group in self.widths.graph.groups])

    def narrowest(self, choice: Choice) -> np.ndarray:
        assert self.widths is not None
        return np.where(self.gone_groups(choice), self.widths.graph.sizes, self.widths.steps.minimum)

    def smallest(self) -> Choice:
        choice = self._deepest
        return choice._replace(kept=tuple(self.narrowest(choice).tolist())) if self.widths else choice


class Counts:
    """MACs, parameters or channels, by the name of the target that counts them."""

    def __init__(self, dimensions: Dimensions) -> None:
        self._dimensions, self._costs = dimensions, dict[Choice, dict[str, Cost]]()

    def costs(self, choice: Choice) -> dict[str, Cost]:
        """The cost of each target under this choice, as a function of the widths."""
        if (choice := choice._replace(kept=None)) not in self._costs:
            analysis, widths = self._dimensions.analysis, self._dimensions.widths
            self._dimensions.structure(choice).apply(model := scratch_copy(analysis.model))
            tracer, parameters = trace(model, analysis.example), parameter_counts(model, analysis.example.outside)
            total = sum(parameters.values())
            self._costs[choice] = {"keep_macs": LinearCost(tracer.macs), "keep_params": LinearCost(total)}
            if widths is None:
                layers = find_layers(model, analysis.example.outside)[0]
                self._costs[choice]["sparsity"] = LinearCost(sum(layer.shape[layer.transposed] for layer in layers))
            else:
                self._costs[choice] = {
                    "keep_macs": mac_cost(widths.graph, tracer),
                    "keep_params": TensorCost(widths.graph, total, parameters),
                    "sparsity": channel_count(widths.graph, ~self._dimensions.gone_groups(choice)),
                }
        return self._costs[choice]

    def total(self, name: str, choice: Choice) -> float:
        widths = self._dimensions.widths
        whole = widths.graph.sizes if widths else np.zeros(0)
        return self.costs(choice)[name].total(np.array(choice.kept) if choice.kept else whole)
