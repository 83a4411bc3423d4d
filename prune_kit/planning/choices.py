"""What each dimension offers, and what a combination of them costs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from prune_kit.graph.groups import Protected
from prune_kit.graph.tracer import trace
from prune_kit.model.copying import scratch_copy
from prune_kit.model.layers import find_layers
from prune_kit.model.naming import is_within
from prune_kit.options import TARGETS, Options
from prune_kit.planning.analysis import Analysis
from prune_kit.planning.blocks import Branch, removal
from prune_kit.planning.channels import ChannelPruning
from prune_kit.planning.costs import Cost, LinearCost, TensorCost, channel_count, mac_cost, parameter_counts
from prune_kit.planning.resolution import Size
from prune_kit.planning.tokens import first_token
from prune_kit.surgery.edits import Resize
from prune_kit.surgery.plan import Plan


class Choice(NamedTuple):
    """An image size, the branches that go, by their index, and the units that each group keeps. None is no change.

    With `first_token`, the last layers skip the tokens that no output reads.
    """

    size: Size | None = None
    branches: tuple[int, ...] = ()
    kept: tuple[int, ...] | None = None
    first_token: bool = False


class Dimensions:
    """All that `options` allow to be cut. `widths` is None where no channel or head can go."""

    def __init__(self, analysis: Analysis, options: Options, limits: Mapping[str, float]) -> None:
        self.analysis, self.options = analysis, options
        self.protected: list[Protected] = []
        self.branches: list[Branch] = []
        self.sizes: dict[Size, Plan] = {}
        self.first_token_modules: list[str] = []
        is_moot = (target := options.target[0]) in ("keep_params", "sparsity")  # to work on fewer positions
        if "blocks" in options.dimensions:
            found, whole = analysis.blocks
            # A layer that may lose only part of itself must stay.
            self.branches = [one for one in found if all(limits.get(name, 1) == 1 for name in one.tensors)]
            self.protected += whole
            if not found and not whole:
                self.protected.append(Protected("blocks", (), 0, "the model adds no branch to that branch's own input"))
            if len(options.dimensions) > 1 and not is_moot:  # asked for alone, blocks go whole
                self.first_token_modules = analysis.first_token_modules
        if "resolution" in options.dimensions:
            self.sizes, why = ({}, f"a smaller image does nothing for {target}") if is_moot else analysis.resolution
            self.protected += [Protected("resolution", (), 0, why)] if why else []
        self.widths = self._widths(limits) if options.cuts_widths else None
        self.protected_widths = analysis.channels.protected if options.cuts_widths else []
        if not (self.widths or self.branches or self.sizes):
            whole = self.protected + self.protected_widths
            reasons = "".join(f"\n  {entry.name}: {entry.reason}" for entry in whole[:8])
            raise ValueError(f"The model has nothing to prune among {', '.join(options.dimensions)}.{reasons}")

    def _widths(self, limits: Mapping[str, float]) -> ChannelPruning | None:
        """Widths need not reach the target alone. Where they can't, they get the finest rounding."""
        no_target = dict.fromkeys(TARGETS) | {
            "sparsity": 0.0,
            "runtime": "eager",
            "round_to": self.options.round_to or 1,
        }
        for options in (self.options, replace(self.options, **no_target)):  # type: ignore[arg-type]
            with suppress(ValueError):
                return ChannelPruning(self.analysis, options, limits)
        return None

    @property
    def image(self) -> Size:
        """The size that the model is called with."""
        return next(edit.before for edit in next(iter(self.sizes.values())).edits if isinstance(edit, Resize))

    def resizing(self, choice: Choice) -> Plan:
        return self.sizes[choice.size] if choice.size else Plan()

    def removal(self, choice: Choice) -> Plan:
        return removal(self.branches[index] for index in choice.branches)

    def skipping(self, choice: Choice) -> Plan:
        """All the work that the choice leaves out: its branches, and the tokens that nothing reads."""
        removed = self.removal(choice)
        names = [name for name in self.first_token_modules if not is_within(name, removed.removed)]
        return removed + first_token(names if choice.first_token else ())

    def structure(self, choice: Choice) -> Plan:
        return self.resizing(choice) + self.skipping(choice)

    def gone_groups(self, choice: Choice) -> np.ndarray:
        """Which groups lie inside the branches that go."""
        assert self.widths is not None
        gone = self.removal(choice).removed
        return np.array([all(is_within(name, gone) for name in group.layers) for group in self.widths.graph.groups])

    def narrowest(self, choice: Choice) -> np.ndarray:
        assert self.widths is not None
        return np.where(self.gone_groups(choice), self.widths.graph.sizes, self.widths.steps.minimum)

    def smallest(self) -> Choice:
        choice = Choice(
            min(self.sizes, default=None), tuple(range(len(self.branches))), None, bool(self.first_token_modules)
        )
        return choice._replace(kept=tuple(self.narrowest(choice).tolist())) if self.widths else choice


class Counts:
    """MACs, parameters or channels, by the name of the target that counts them."""

    def __init__(self, dimensions: Dimensions) -> None:
        self._dimensions, self._costs = dimensions, dict[Choice, dict[str, Cost]]()

    def costs(self, choice: Choice) -> dict[str, Cost]:
        """As functions of the widths."""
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
