"""Channel granularity: which units of which groups go."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prune_kit.graph.channels import FIXED
from prune_kit.importance.criteria import Criterion, Lamp
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.importance.units import UnitScorer
from prune_kit.model.naming import layer_name
from prune_kit.options import Options
from prune_kit.planning.allocation import Allocator
from prune_kit.planning.analysis import Analysis
from prune_kit.planning.correction import corrections, kinds_of
from prune_kit.planning.costs import Cost, TensorCost, channel_count, mac_cost, parameter_counts
from prune_kit.planning.ranking import Ranking, step_losses
from prune_kit.planning.refusals import costliest, with_remedies
from prune_kit.planning.speedup import plan_widths
from prune_kit.planning.strategy import Strategy
from prune_kit.planning.widths import ROUNDING, WidthSteps
from prune_kit.recovery.repair import Cut, Repair, Repaired
from prune_kit.surgery.equivalence import ShrinkError, shrink_fault
from prune_kit.surgery.masks import ChannelMasks
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.slicing import slicing

# Tensor cores and vector units want multiples of 8. Finer steps are for targets that those cannot reach.
DEFAULT_ROUNDINGS = (8, 4, 2, 1)
EVEN_WITHIN = 1.2  # times the fraction that most groups keep


class ChannelPruning(Strategy):
    scores_pairs = shrinks = True

    def __init__(self, analysis: Analysis, options: Options, limits: Mapping[str, float]) -> None:
        self._analysis, self._found, self._options = analysis, analysis.channels, options
        model, example = analysis.model, analysis.example
        self.graph = graph = self._found.graph
        if not any(group.dimension in options.dimensions for group in graph.groups):
            wanted = "channels" if "channels" in options.dimensions else "heads"
            raise ValueError(f"The model has no {wanted} that can be pruned.{self._obstacles()}")
        self.layers = [graph.layer(name) for name in graph.weights if {(name, 0), (name, 1)} & graph.units_on.keys()]
        parameters = parameter_counts(model, example.outside)
        self._macs = mac_cost(graph)
        self._params = TensorCost(graph, sum(parameters.values()), parameters)
        self._channels = channel_count(graph)
        costs: dict[str, Cost] = {"keep_params": self._params, "sparsity": self._channels}
        self._cost = costs.get(options.target[0], self._macs)
        self._limits = limits
        # The ramp takes single steps, since losing 8 of 16 channels at once can cause a lasting spike in the loss.
        self._fine_steps = self._steps_at(1)
        self.steps = self._coarsest_steps()
        # Where all groups are cut alike, the final widths don't depend on any score.
        self._even_widths = self._even_cut(self.steps)
        self._scorer, self._ranking = UnitScorer(graph, self.layers), Ranking(graph)
        self._layout = ChannelMasks(graph)
        self.masked = self._layout.names
        self.keep = np.ones(graph.sizes.sum(), dtype=bool)
        self._final: dict[str, Any] | None = None  # for speedup: "kept" units in each group, and the measured "speedup"
        self._flat = self._layout.flat(self.keep)
        self._views = self._layout.views(self._flat)

    def _steps_at(self, round_to: int | np.ndarray) -> WidthSteps:
        return WidthSteps(self.graph, round_to, self._options.min_channels, self._limits, self._options.dimensions)

    def _even_cut(self, steps: WidthSteps) -> np.ndarray:
        return Allocator(steps, self._cost, self.graph.sizes, steps.minimum).evenly(self._budget(1.0))

    def _coarsest_steps(self) -> WidthSteps:
        options = self._options
        for round_to in [options.round_to] if options.round_to else DEFAULT_ROUNDINGS:
            steps = self._steps_at(round_to)
            lowest = self._cost.total(steps.minimum) / self._cost.total(self.graph.sizes)
            if options.speedup or lowest <= options.fraction_kept * ROUNDING:
                return steps if options.speedup or options.round_to else self._fine_enough(steps, round_to)
        raise options.unreachable(
            lowest,
            f"That is with min_channels={options.min_channels}, round_to={round_to}, max_sparsity="
            f"{options.max_sparsity} and {len(self._found.protected)} protected widths.{self._obstacles()}",
        )

    def _fine_enough(self, steps: WidthSteps, round_to: int) -> WidthSteps:
        """Halve the rounding of narrow groups for as long as it keeps an even cut from being even."""
        sizes, roundings = self.graph.sizes, np.full(len(self.graph.groups), round_to)
        while True:
            kept = self._even_cut(steps)
            free = kept > self._fine_steps.minimum
            level = np.median((kept / sizes)[free]) if free.any() else 1.0
            uneven = free & (steps.strides > 1) & (np.abs(np.log(kept / sizes / level)) > math.log(EVEN_WITHIN))
            coarse = (steps.strides > 1) & (steps.strides > (EVEN_WITHIN - 1) / 2 * level * sizes)
            if not (uneven.any() and coarse.any()):
                return steps
            roundings[coarse & uneven if (coarse & uneven).any() else coarse] //= 2
            steps = self._steps_at(roundings)

    def _obstacles(self) -> str:
        left_out = {group.dimension for group in self.graph.groups} - set(self._options.dimensions)
        hints = "".join(f"\n  The model has {name} that can go. Remedy: add them to `dimensions`." for name in left_out)
        return hints + costliest(self._found.protected, self._found.macs)

    @property
    def kept(self) -> np.ndarray:
        """Units left in each group."""
        return self.graph.count_by_group(self.keep)

    def reduce(self, values: Sequence[Tensor]) -> Tensor:
        return self._scorer.reduce(values)

    def scores(self, criterion: Criterion, inputs: ScoringInputs) -> np.ndarray:
        inputs = self._as_computed(criterion, inputs)
        return criterion.of_units(self._scorer, inputs, self._scorer.l1(inputs), self.keep)

    def removal_order(self, criterion: Criterion, inputs: ScoringInputs) -> np.ndarray:
        return self.order(self.scores(criterion, inputs))

    @property
    def awaits_timing(self) -> bool:
        return bool(self._options.speedup) and self._final is None

    def time_ahead(self, inputs: ScoringInputs) -> None:
        self._time(Lamp(), self.scores(Lamp(), inputs))

    def forget_target(self) -> None:
        self._final = None

    def order(self, scores: np.ndarray) -> np.ndarray:
        """The order in which units go."""
        return self._ranking.order(scores, self.keep)

    def checked(self, scores: np.ndarray, criterion: Criterion, repair: Repair, fraction: float) -> np.ndarray:
        """The scores, corrected by trial cuts to `fraction` of the cost if that gives a better cut on held-out data."""
        batches, steps, sizes, order = repair.batches, self.steps, self.graph.sizes, self.order(scores)
        budget = fraction * self._cost.total(sizes)
        competes = criterion.needs_calibration and self._options.scope != "layer" and self._final is None
        is_open = competes and self.keep.all() and self._cost.total(steps.minimum) < budget and fraction < 1
        # A trial can't show the harm to classes that the data lacks, and would undo the credit that they got.
        if not (is_open and batches.held_out) or batches.unseen_classes:
            return scores

        def loss(kept: np.ndarray) -> float:
            masks = self._layout.views(self._layout.flat(self._ranking.highest(order, kept)).to(batches.device))
            return repair.compensated(Cut(list(zip(self.masked, masks)))).loss

        allocator, losses = Allocator(steps, self._cost, sizes, steps.minimum), self.losses(criterion, scores)
        kept, even = allocator.by_loss(budget, losses, True), allocator.evenly(budget)
        kinds = kinds_of([group.name for group in self.graph.groups], self._macs.marginal(sizes) * sizes)
        tried = np.where(np.bincount(kinds, sizes - kept)[kinds], kept, even)  # a kind may be spared by mistake
        lost = losses * (steps.upper - steps.lower) * steps.down_to(tried)
        factors = corrections(
            kinds, np.bincount(steps.group, lost, len(sizes)), lambda chosen: loss(np.where(chosen, tried, sizes))
        )
        corrected = scores * factors[self.graph.group_of_unit]
        other = allocator.by_loss(budget, self.losses(criterion, corrected), True)
        return corrected if (other != kept).any() and loss(other) < loss(kept) else scores

    def losses(self, criterion: Criterion, scores: np.ndarray) -> np.ndarray:
        """What a unit loses on each of `steps`."""
        # Only calibration tells what a group is worth beside another. Without it, each counts the same.
        criterion, scores = criterion if criterion.needs_calibration else Lamp(), np.abs(scores)
        return self.steps.rising(step_losses(self.graph, self.steps, criterion, scores, self.keep, self.order(scores)))

    def _time(self, criterion: Criterion, scores: np.ndarray) -> None:
        model, example, losses = self._analysis.model, self._analysis.example, self.losses(criterion, scores)
        self.fix(
            *plan_widths(model, example, self.graph, self.steps, losses, criterion.needs_calibration, self._options)
        )

    def fix(self, kept: np.ndarray, speedup: float | None) -> None:
        """Make these the final widths, whatever the target."""
        self._final = {"kept": kept.tolist(), "speedup": speedup and float(speedup)}

    def select(self, progress: float, criterion: Criterion, inputs: ScoringInputs) -> None:
        self._select(progress, criterion, self.scores(criterion, inputs))

    def repaired(self, progress: float, criterion: Criterion, inputs: ScoringInputs, repair: Repair) -> Repaired:
        scores = self.scores(criterion, inputs)
        if progress >= 1:
            scores = self.checked(scores, criterion, repair, self._options.fraction_kept)
        self._select(progress, criterion, scores)
        return repair(self.cut(repair.batches.device))

    def _select(self, progress: float, criterion: Criterion, scores: np.ndarray) -> None:
        order = self.order(scores)
        if self.awaits_timing:
            self._time(criterion, scores)
        if self._final is not None:
            kept = np.minimum(self.kept, self._fine_steps.part_way(np.array(self._final["kept"]), progress))
        else:
            kept = self._within_budget(1.0, criterion, scores, order, self.steps.minimum)
            if progress < 1:  # masks only grow, so a detour now could rule out the widths that land on the target
                kept = self._within_budget(progress, criterion, scores, order, kept)
        self.set_keep(self._ranking.highest(order, kept))

    def _budget(self, progress: float) -> float:
        return self._cost.total(self.graph.sizes) * (1 - progress * (1 - self._options.fraction_kept))

    def _within_budget(
        self, progress: float, criterion: Criterion, scores: np.ndarray, order: np.ndarray, floor: np.ndarray
    ) -> np.ndarray:
        by_layer = (self._options.scope or ("global" if criterion.estimates_loss else "layer")) == "layer"
        if by_layer and progress == 1 and (self._even_widths <= self.kept).all():
            return self._even_widths
        steps = self.steps if progress == 1 else self._fine_steps
        allocator, budget = Allocator(steps, self._cost, steps.at_most(self.kept), floor), self._budget(progress)
        if by_layer:
            return allocator.evenly(budget)
        losses = steps.rising(step_losses(self.graph, steps, criterion, scores, self.keep, order))
        if not criterion.estimates_loss:
            return allocator.in_order(budget, losses)
        return allocator.by_loss(budget, losses, criterion.needs_calibration)

    def set_keep(self, keep: np.ndarray) -> None:
        self.keep = keep
        self._flat.copy_(self._layout.flat(keep))

    @contextmanager
    def keeping(self, keep: np.ndarray) -> Iterator[None]:
        """Cut for a moment only. Units that have gone rank last, so a cut that stayed would change the next one."""
        before = self.keep
        self.set_keep(keep)
        try:
            yield
        finally:
            self.set_keep(before)

    def masks(self, device: torch.device) -> list[Tensor]:
        if self._flat.device != device:
            self._flat = self._flat.to(device)
            self._views = self._layout.views(self._flat)
        return self._views

    def plan(self) -> Plan:
        return self._analysis.described(self.narrowing())

    def narrowing(self) -> Plan:
        return slicing(self.graph, self.keep, self._analysis.model)

    def check_shrink(self, model: nn.Module) -> None:
        self.check_narrowing(model)
        self._analysis.check_described(model, self.narrowing())

    def check_narrowing(self, model: nn.Module) -> None:
        fault = shrink_fault(model, self.graph, self.keep, self._analysis.example, self._found.training)
        if fault:
            raise ShrinkError(fault, "Add the layers that feed this place to `ignore`.")

    def totals(self) -> dict[str, Any]:
        widths = {"dense": self.graph.sizes, "kept": self.kept, "minimum": self.steps.minimum}
        return {
            "sparsity": 1 - self._channels.total(widths["kept"]) / self._channels.total(widths["dense"]),
            "macs": {key: round(self._macs.total(kept)) for key, kept in widths.items()},
            "params": {key: round(self._params.total(kept)) for key, kept in widths.items()},
            "speedup": self._final and self._final["speedup"],
        }

    def details(self) -> dict[str, Any]:
        graph, sizes, kept = self.graph, self.graph.sizes, self.kept
        macs, params = (cost.marginal(sizes) * sizes / cost.total(sizes) for cost in (self._macs, self._params))
        groups = [
            {
                "name": group.name,
                "dimension": group.dimension,
                "layers": list(group.layers),
                "width": group.width,
                "kept": int(kept[index]) * group.channels_per_unit,
                "minimum": int(self.steps.minimum[index]) * group.channels_per_unit,
                "macs_share": float(macs[index]),
                "params_share": float(params[index]),
            }
            for index, group in enumerate(graph.groups)
        ]
        stays, layers = np.append(self.keep, True), []
        for name in graph.weights:
            shape = graph.shapes[name]
            left = [int(stays[graph.units_on.get((name, a), [FIXED] * size)].sum()) for a, size in enumerate(shape)]
            sparsity = 1 - math.prod(left) / math.prod(shape)
            layers.append({"name": layer_name(name), "shape": list(shape), "kept_shape": left, "sparsity": sparsity})
        return {"groups": groups, "layers": layers, "protected": with_remedies(self._found.protected)}

    def _widths(self) -> dict[str, int]:
        return {group.name: len(group.units) for group in self.graph.groups}

    def state_dict(self) -> dict[str, Any]:
        return {"groups": self._widths(), "keep": torch.from_numpy(self.keep.copy()), "plan": self._final}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = dict(zip(state["groups"], state["keep"].cpu().split(list(state["groups"].values()))))
        widths = self._widths()
        if lost := [name for name, keep in saved.items() if widths.get(name) != len(keep) and not keep.all()]:
            raise ValueError(
                f"The saved state has pruned {', '.join(lost[:5])}, which must now stay whole. "
                "Use the `ignore` list and the model that it was saved with."
            )
        whole = {name: torch.ones(size, dtype=torch.bool) for name, size in widths.items()}
        keep = [saved[name] if len(saved.get(name, ())) == size else whole[name] for name, size in widths.items()]
        self.set_keep(torch.cat(keep).numpy())
        self._final = state["plan"] if list(saved) == list(widths) else None
