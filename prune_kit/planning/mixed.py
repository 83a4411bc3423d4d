"""The strategy for `dimensions` that include more than widths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prune_kit.dimensions import KINDS
from prune_kit.importance.criteria import Criterion
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.model.layers import Layer, find_layers, pair_sums
from prune_kit.model.naming import is_within, named_tensors
from prune_kit.options import Options
from prune_kit.planning.analysis import Analysis
from prune_kit.planning.choice_costs import ChoiceCosts, CountedCosts, TimedCosts
from prune_kit.planning.choices import Choice, Counts, Dimensions
from prune_kit.planning.planner import Planner
from prune_kit.planning.refusals import with_remedies
from prune_kit.planning.strategy import Strategy
from prune_kit.recovery.repair import Repair, Repaired
from prune_kit.surgery.plan import Plan


class MixedPruning(Strategy):
    """The first event plans for the whole target. Widths then follow the progress, and the rest happens at 1."""

    scores_pairs = shrinks = True

    def __init__(self, analysis: Analysis, options: Options, limits: Mapping[str, float]) -> None:
        self.dimensions = dimensions = Dimensions(analysis, options, limits)
        self._analysis, self._options, self._widths = analysis, options, dimensions.widths
        self._all_layers = find_layers(analysis.model, analysis.example.outside)[0]
        self.layers = self._widths.layers if self._widths else self._all_layers
        tensors = named_tensors(analysis.model)
        self._zeroed = dimensions.zeroed(dimensions.smallest())
        self._shapes = [[1] * tensors[name].ndim for name in self._zeroed]
        self.masked = (self._widths.masked if self._widths else []) + self._zeroed
        self._stays = torch.ones(len(self._zeroed), dtype=torch.bool)
        self._views: list[Tensor] | None = None

        self._counts = Counts(dimensions)
        self._counts.costs(dimensions.smallest())  # now, while the model is whole
        self._counts.costs(Choice())
        self._costs: ChoiceCosts | None = None
        self._choice: Choice | None = None
        self._speedup: float | None = None
        self._done = False
        if not options.speedup:
            self.costs.check_reach(options.fraction_kept)

    @property
    def costs(self) -> ChoiceCosts:
        if self._costs is None:
            name, shared = self._options.target[0], (self.dimensions, self._counts)
            self._costs = TimedCosts(*shared) if name == "speedup" else CountedCosts(*shared, name)
        return self._costs

    @property
    def refitted(self) -> list[Layer]:
        # The trace also finds layers that are no Linear or Conv, such as a matrix product with a stored weight.
        own = {layer.weight: layer for layer in self._widths.layers} if self._widths else {}
        others = [layer for layer in self._all_layers if layer.weight not in {*own, *self._analysis.ignored}]
        return [*own.values(), *others]

    def reduce(self, values: Sequence[Tensor]) -> Tensor:
        return self._widths.reduce(values) if self._widths else pair_sums(values, signed=True).flat

    @property
    def awaits_timing(self) -> bool:
        return bool(self._options.speedup) and self._choice is None

    def time_ahead(self, inputs: ScoringInputs) -> None:
        """Check only that the target is reachable. The cut itself is chosen once there is calibration data."""
        self.costs.check_reach(self._options.fraction_kept)
        self._costs = None

    def select(self, progress: float, criterion: Criterion, inputs: ScoringInputs) -> None:
        if self._choice is None:
            raise uncalibrated(self._options)
        if self._widths and self._choice.kept:
            self._widths.select(progress, criterion, inputs)
        self._reach(progress >= 1)

    def repaired(self, progress: float, criterion: Criterion, inputs: ScoringInputs, repair: Repair) -> Repaired:
        if self._choice is None:
            try:
                planner = Planner(self.dimensions, self.costs, repair, criterion, inputs, trains_on=self.trains_on)
                choice, result = planner.best(self._options.fraction_kept, is_last=progress >= 1)
                self._choose(choice, 1 / self.costs.fraction(choice) if self._options.speedup else None)
            finally:
                self._costs = None  # with its copies of the model
            if progress >= 1:
                if self._widths and (keep := planner.keep(choice)) is not None:
                    self._widths.set_keep(keep)
                self._reach(True)
                return repair.last_recovery(result)
        self.select(progress, criterion, inputs)
        keep = self._widths.keep if self._widths else None
        return repair(self.dimensions.cut(self._now, keep, repair.batches.reference))

    def _choose(self, choice: Choice | None, speedup: float | None) -> None:
        self._choice, self._speedup = choice, speedup
        if choice:
            self._counts.costs(choice)  # before the model changes
        if self._widths and choice and choice.kept:
            self._widths.fix(np.array(choice.kept), speedup)

    def _reach(self, done: bool) -> None:
        self._done = done
        zeroed = set(self.dimensions.zeroed(self._now))
        self._stays.copy_(torch.tensor([name not in zeroed for name in self._zeroed]))

    @property
    def _now(self) -> Choice:
        choice = self._choice if self._done and self._choice else Choice()
        return choice._replace(kept=tuple(self._widths.kept.tolist())) if self._widths else choice

    def masks(self, device: torch.device) -> list[Tensor]:
        if self._views is None or self._stays.device != device:
            self._stays = self._stays.to(device)
            own = [self._stays[index].view(shape) for index, shape in enumerate(self._shapes)]
            self._views = (self._widths.masks(device) if self._widths else []) + own
        return self._views

    def live_plan(self) -> Plan:
        return self.dimensions.masking(self._now)

    def plan(self) -> Plan:
        return self.live_plan() + self.dimensions.shrinking(self._now)

    def check_shrink(self, model: nn.Module) -> None:
        self.dimensions.check_shrink(self._now, model)

    def totals(self) -> dict[str, Any]:
        choices = {"dense": Choice(), "kept": self._now, "minimum": self.dimensions.smallest()}
        macs, params, channels = (
            {key: round(self._counts.total(name, choice)) for key, choice in choices.items()}
            for name in ("keep_macs", "keep_params", "sparsity")
        )
        sparsity = 1 - channels["kept"] / max(channels["dense"], 1)
        return {"sparsity": sparsity, "macs": macs, "params": params, "speedup": self._speedup}

    def details(self) -> dict[str, Any]:
        dimensions, now = self.dimensions, self._now
        shapes = [(layer.name, list(layer.shape)) for layer in self._all_layers]
        whole = [{"name": name, "shape": shape, "kept_shape": shape, "sparsity": 0.0} for name, shape in shapes]
        details: dict[str, Any] = self._widths.details() if self._widths else {"groups": [], "layers": whole}
        gone = dimensions.removal(now).removed
        for layer in details["layers"]:
            if is_within(layer["name"], gone):
                layer |= {"kept_shape": [0] * len(layer["shape"]), "sparsity": 1.0}
        for group in details["groups"]:
            group["kept"] *= not all(is_within(name, gone) for name in group["layers"])
        others = [asdict(entry) | {"layers": list(entry.layers)} for entry in dimensions.protected]
        details["protected"] = with_remedies(dimensions.protected_widths) + others
        details |= {kind.key: list(kind.unasked) for kind in KINDS if kind.unasked is not None}
        entries = {one.key: one.summary(now.level(one), gone) for one in dimensions.asked}
        return details | {key: entry for key, entry in entries.items() if entry is not None}

    def state_dict(self) -> dict[str, Any]:
        state = self._widths.state_dict() if self._widths else {"groups": {}, "keep": torch.ones(0), "plan": None}
        if self._choice is None:
            return state
        levels = {one.state_key: one.to_state(level) for one, level in self.dimensions.chosen(self._choice)}
        return state | {"choice": levels | {"kept": self._choice.kept, "speedup": self._speedup, "done": self._done}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = state.get("choice") or {}
        choice, asked = Choice(kept=saved["kept"]) if saved else None, {one.key: one for one in self.dimensions.asked}
        applied = Plan.from_state(state["applied"]) if state.get("applied") else Plan()
        for kind in (kind for kind in KINDS if saved.get(kind.state_key)):
            try:
                if choice is None or kind.key not in asked:
                    raise LookupError(f"the {kind.key}")
                choice = choice.at(asked[kind.key], asked[kind.key].from_state(saved[kind.state_key], applied))
            except LookupError as lost:
                raise ValueError(
                    f"The saved state has cut {lost}, which must now stay whole. "
                    "Use the options, the example and the model that it was saved with."
                ) from None
        if self._widths:
            self._widths.load_state_dict(state)
        self._choose(choice, saved.get("speedup"))
        self._reach(saved.get("done", False))


def uncalibrated(options: Options) -> ValueError:
    return ValueError(
        f"dimensions with {', '.join(options.calibrated_dimensions)} needs calibration batches: those cuts are "
        "chosen by what they do to the outputs on real data. The batches need no labels."
    )
