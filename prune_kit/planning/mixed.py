"""The strategy for `dimensions` that include blocks or resolution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prune_kit.importance.criteria import Criterion
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.model.layers import Layer, find_layers, pair_sums
from prune_kit.model.naming import is_within, named_tensors
from prune_kit.options import Options
from prune_kit.planning.analysis import Analysis
from prune_kit.planning.blocks import zero_branches
from prune_kit.planning.choices import Choice, Counts, Dimensions
from prune_kit.planning.planner import Planner
from prune_kit.planning.prices import CountedPrices, Prices, TimedPrices
from prune_kit.planning.refusals import with_remedies
from prune_kit.planning.strategy import Strategy
from prune_kit.recovery.repair import Cut, Repair, Repaired
from prune_kit.surgery.equivalence import ShrinkError, plan_fault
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
        self._owners = [(index, name) for index, branch in enumerate(dimensions.branches) for name in branch.tensors]
        self._shapes = [[1] * tensors[name].ndim for _, name in self._owners]
        self.masked = (self._widths.masked if self._widths else []) + [name for _, name in self._owners]
        self._stays = torch.ones(len(dimensions.branches), dtype=torch.bool)
        self._views: list[Tensor] | None = None

        self._counts = Counts(dimensions)
        self._counts.costs(dimensions.smallest())  # now, while the model is whole
        self._counts.costs(Choice())
        self._prices: Prices | None = None
        self._choice: Choice | None = None
        self._speedup: float | None = None
        self._done = False
        if not options.speedup:
            self.prices.check_reach(options.fraction_kept)

    @property
    def prices(self) -> Prices:
        if self._prices is None:
            name, shared = self._options.target[0], (self.dimensions, self._counts)
            self._prices = TimedPrices(*shared) if name == "speedup" else CountedPrices(*shared, name)
        return self._prices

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
        """Only the reach: the choice waits for calibration data."""
        self.prices.check_reach(self._options.fraction_kept)
        self._prices = None

    def select(self, progress: float, criterion: Criterion, inputs: ScoringInputs) -> None:
        if self._choice is None:
            raise uncalibrated(self._options)
        if self._widths and self._choice.kept:
            self._widths.select(progress, criterion, inputs)
        self._reach(progress >= 1)

    def repaired(self, progress: float, criterion: Criterion, inputs: ScoringInputs, repair: Repair) -> Repaired:
        if self._choice is None:
            try:
                planner = Planner(self.dimensions, self.prices, repair, criterion, inputs)
                choice, result = planner.best(self._options.fraction_kept, recover=progress >= 1)
                self._choose(choice, 1 / self.prices.share(choice) if self._options.speedup else None)
            finally:
                self._prices = None  # with its copies of the model
            if progress >= 1:
                if self._widths and (keep := planner.keep(choice)) is not None:
                    self._widths.set_keep(keep)
                self._reach(True)
                return result
        self.select(progress, criterion, inputs)
        masks = list(zip(self.masked, self.masks(repair.batches.device)))
        narrowing = self._widths.plan() if self._widths else Plan()
        return repair(Cut(masks, self.live_plan(), self.dimensions.removal(self._now), narrowing))

    def _choose(self, choice: Choice | None, speedup: float | None) -> None:
        self._choice, self._speedup = choice, speedup
        if choice:
            self._counts.costs(choice)  # before the model changes
        if self._widths and choice and choice.kept:
            self._widths.fix(np.array(choice.kept), speedup)

    def _reach(self, done: bool) -> None:
        self._done = done
        self._stays.copy_(torch.tensor([index not in self._now.branches for index in range(len(self._stays))]))

    @property
    def _now(self) -> Choice:
        choice = self._choice if self._done and self._choice else Choice()
        return choice._replace(kept=tuple(self._widths.kept.tolist())) if self._widths else choice

    def masks(self, device: torch.device) -> list[Tensor]:
        if self._views is None or self._stays.device != device:
            self._stays = self._stays.to(device)
            own = [self._stays[index].view(shape) for (index, _), shape in zip(self._owners, self._shapes)]
            self._views = (self._widths.masks(device) if self._widths else []) + own
        return self._views

    def live_plan(self) -> Plan:
        return self.dimensions.resizing(self._now)

    def plan(self) -> Plan:
        return (
            self.live_plan() + (self._widths.plan() if self._widths else Plan()) + self.dimensions.skipping(self._now)
        )

    def check_shrink(self, model: nn.Module) -> None:
        if self._widths:
            self._widths.check_shrink(model)
        mask = partial(zero_branches, branches=[self.dimensions.branches[index] for index in self._now.branches])
        plan = self.dimensions.skipping(self._now)
        if plan.edits and (fault := plan_fault(model, plan, mask, self._analysis.example, [])):
            raise ShrinkError(fault, "Add that block to `ignore`.")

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
        details["blocks"] = [
            {"name": branch.name, "modules": [edit.name for edit in branch.edits], "removed": index in now.branches}
            for index, branch in enumerate(dimensions.branches)
        ]
        if now.first_token:
            details["first_token"] = [name for name in dimensions.first_token_modules if not is_within(name, gone)]
        if dimensions.sizes:
            image = list(dimensions.image)
            details["resolution"] = {
                "dense": image,
                "kept": list(now.size or image),
                "minimum": list(min(dimensions.sizes)),
            }
        return details

    def state_dict(self) -> dict[str, Any]:
        state = self._widths.state_dict() if self._widths else {"groups": {}, "keep": torch.ones(0), "plan": None}
        if self._choice is None:
            return state
        size, branches, kept, first_token = self._choice
        names = [self.dimensions.branches[index].name for index in branches]
        choice = {"size": size, "blocks": names, "kept": kept, "first_token": first_token}
        return state | {"choice": choice | {"speedup": self._speedup, "done": self._done}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved, choice = state.get("choice") or {}, None
        if saved:
            known = {branch.name: index for index, branch in enumerate(self.dimensions.branches)}
            lost = [name for name in saved["blocks"] if name not in known]
            if (first_token := saved.get("first_token", False)) and not self.dimensions.first_token_modules:
                lost.append("the last layers' tokens")
            if lost or (saved["size"] and saved["size"] not in self.dimensions.sizes):
                raise ValueError(
                    f"The saved state has cut {', '.join(lost[:5]) or 'the resolution'}, which must now stay whole. "
                    "Use the options, the example and the model that it was saved with."
                )
            choice = Choice(saved["size"], tuple(known[name] for name in saved["blocks"]), saved["kept"], first_token)
        if self._widths:
            self._widths.load_state_dict(state)
        self._choose(choice, saved.get("speedup"))
        self._reach(saved.get("done", False))


def uncalibrated(options: Options) -> ValueError:
    return ValueError(
        f"dimensions with {' and '.join(options.calibrated_dimensions)} needs calibration batches: those cuts are "
        "chosen by what they do to the outputs on real data. The batches need no labels."
    )
