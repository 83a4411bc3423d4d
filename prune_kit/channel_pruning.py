"""Channel granularity: which units of which groups go."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prune_kit.analysis import analyse
from prune_kit.channel_masks import ChannelMasks
from prune_kit.channel_scores import LOSS_ESTIMATES, Ranking, UnitScorer, step_losses
from prune_kit.costs import ChannelCount, Cost, TensorCost, parameter_counts
from prune_kit.cuts import Cuts
from prune_kit.equivalence import shrink_fault
from prune_kit.example import Example
from prune_kit.graph.groups import FIXED, layer_name
from prune_kit.layers import Layer
from prune_kit.options import Options
from prune_kit.strategy import Evidence
from prune_kit.widths import CLOSE_ENOUGH, EVEN_SHARE, ROUNDING, Ladder

# Tensor cores and vector units want multiples of 8. Finer steps are for targets that those cannot reach.
DEFAULT_ROUNDINGS = (8, 4, 2, 1)
# What a unit costs depends on its neighbours' widths, so a long way down is priced anew at each such factor.
STAGE = 0.7


class ChannelPruning:
    scores_pairs = True

    def __init__(
        self, model: nn.Module, example: Example, options: Options, ignored: set[str], limits: Mapping[str, float]
    ) -> None:
        self.model, self._example, self._options = model, example, options
        self._analysis = analyse(model, example, ignored)
        self.graph = graph = self._analysis.graph
        if not graph.groups:
            reasons = "".join(f"\n  {entry.name}: {entry.reason}" for entry in self._analysis.protected[:8])
            raise ValueError(f"The model has no channels that can be pruned.{reasons}")
        self.layers = [
            Layer(name, graph.shapes[name], use.groups, use.transposed)
            for name, use in graph.weights.items()
            if (name, 0) in graph.units_on or (name, 1) in graph.units_on
        ]
        parameters = parameter_counts(model, example.outside)
        self._macs = TensorCost(graph, self._analysis.macs, {name: use.macs for name, use in graph.weights.items()})
        self._params = TensorCost(graph, sum(parameters.values()), parameters)
        self._channels = ChannelCount(graph)
        costs: dict[str, Cost] = {"keep_params": self._params, "sparsity": self._channels}
        self._cost = costs.get(options.target[0], self._macs)
        self._ladder = self._coarsest_ladder(limits)
        # For the way to the target. Losing 8 of 16 channels at once can set off a spike that training never mends.
        self._fine_ladder = Ladder(graph, 1, options.min_channels, limits)
        # Where all groups are cut alike, the final widths don't depend on any score.
        self._even_widths = self._ladder.choose(
            self._cost, self._budget(1.0), self._ladder.evenly(), graph.sizes, self._ladder.minimum
        )
        self._scorer, self._ranking = UnitScorer(graph, self.layers), Ranking(graph)
        self._layout = ChannelMasks(graph)
        self.masked = self._layout.names
        self.keep = np.ones(graph.sizes.sum(), dtype=bool)
        self.plan: dict[str, Any] | None = None  # for speedup: "kept" units in each group, and the measured "speedup"
        self._flat = self._layout.flat(self.keep)
        self._views = self._layout.views(self._flat)

    def _coarsest_ladder(self, limits: Mapping[str, float]) -> Ladder:
        options = self._options
        for round_to in [options.round_to] if options.round_to else DEFAULT_ROUNDINGS:
            ladder = Ladder(self.graph, round_to, options.min_channels, limits)
            lowest = self._cost.total(ladder.minimum) / self._cost.total(self.graph.sizes)
            if options.speedup or lowest <= options.fraction_kept * ROUNDING:
                return ladder
        whole = [entry.name for entry in self._analysis.protected]
        listed = ", ".join(whole[:5]) + ", …" * (len(whole) > 5)
        raise options.unreachable(
            lowest,
            f"That is with min_channels={options.min_channels}, round_to={round_to}, max_sparsity="
            f"{options.max_sparsity} and {len(whole)} protected widths ({listed}).",
        )

    @property
    def kept(self) -> np.ndarray:
        """Units left in each group."""
        return np.add.reduceat(self.keep, self.graph.sizes.cumsum() - self.graph.sizes, dtype=np.int64)

    def reduce(self, values: Sequence[Tensor]) -> Tensor:
        return self._scorer.reduce(values)

    def removal_order(self, evidence: Evidence) -> np.ndarray:
        return self._ranking.order(self._scorer.scores(evidence, self.keep), self.keep)

    def plan_speedup(self, evidence: Evidence) -> None:
        """Measure the device, and fix the final widths."""
        self._plan(evidence, self._scorer.scores(evidence, self.keep))

    def _plan(self, evidence: Evidence, scores: np.ndarray) -> None:
        from prune_kit.latency import plan_widths

        graph, ladder = self.graph, self._ladder
        criterion = evidence.criterion if evidence.criterion == "second_order" else "lamp"
        scores = np.abs(scores)
        losses = step_losses(graph, ladder, criterion, scores, self.keep, self._ranking.order(scores, self.keep))
        losses *= ladder.upper - ladder.lower
        kept, speedup = plan_widths(self.model, self._example, graph, ladder, losses, self._options)
        self.plan = {"kept": kept.tolist(), "speedup": float(speedup)}

    def select(self, progress: float, evidence: Evidence) -> None:
        scores = self._scorer.scores(evidence, self.keep)
        order = self._ranking.order(scores, self.keep)
        if self._options.speedup:
            if self.plan is None:
                self._plan(evidence, scores)
            assert self.plan is not None
            kept = np.minimum(self.kept, self._fine_ladder.part_way(np.array(self.plan["kept"]), progress))
        else:
            kept = self._within_budget(1.0, evidence, scores, order, self._ladder.minimum)
            if progress < 1:  # masks only grow, so a detour now could rule out the widths that land on the target
                kept = self._within_budget(progress, evidence, scores, order, kept)
        self._set_keep(self._ranking.highest(order, kept))

    def _budget(self, progress: float) -> float:
        return self._cost.total(self.graph.sizes) * (1 - progress * (1 - self._options.fraction_kept))

    def _within_budget(
        self, progress: float, evidence: Evidence, scores: np.ndarray, order: np.ndarray, floor: np.ndarray
    ) -> np.ndarray:
        estimates_loss = evidence.criterion in LOSS_ESTIMATES
        by_layer = (self._options.scope or ("global" if estimates_loss else "layer")) == "layer"
        if by_layer and progress == 1 and (self._even_widths <= self.kept).all():
            return self._even_widths
        ladder = self._ladder if progress == 1 else self._fine_ladder
        cost, budget, kept = self._cost, self._budget(progress), ladder.at_most(self.kept)
        if by_layer:
            return ladder.choose(cost, budget, ladder.evenly(), kept, floor)
        losses = ladder.rising(step_losses(self.graph, ladder, evidence.criterion, scores, self.keep, order))
        if not estimates_loss:
            return ladder.choose(cost, budget, losses, kept, floor)
        even = ladder.choose(cost, budget, ladder.evenly(), kept, floor)
        floor = np.maximum(floor, ladder.at_least(EVEN_SHARE * even))
        stages = max(1, math.ceil(math.log(budget / cost.total(kept), STAGE)))
        for remaining in reversed(range(stages)):
            price = np.maximum(cost.marginal(kept), 1e-30)[ladder.group]
            kept = ladder.choose(cost, budget / STAGE**remaining, losses / price, kept, floor)
        close = budget - CLOSE_ENOUGH * cost.total(self.graph.sizes)
        return kept if cost.total(kept) >= min(cost.total(even), close) else even

    def _set_keep(self, keep: np.ndarray) -> None:
        self.keep = keep
        self._flat.copy_(self._layout.flat(keep))

    def masks(self, device: torch.device) -> list[Tensor]:
        if self._flat.device != device:
            self._flat = self._flat.to(device)
            self._views = self._layout.views(self._flat)
        return self._views

    def cuts(self) -> Cuts:
        return Cuts.of(self.graph, self.keep, self.model)

    def check_shrink(self, model: nn.Module) -> None:
        fault = shrink_fault(model, self.graph, self.keep, self._example, self._analysis.training)
        if fault:
            raise RuntimeError(
                f"The shrunk model would not equal the masked one: {fault}. Nothing was shrunk. "
                "Add the layers that feed this place to `ignore`."
            )

    def totals(self) -> dict[str, Any]:
        widths = {"dense": self.graph.sizes, "kept": self.kept, "minimum": self._ladder.minimum}
        return {
            "sparsity": 1 - self._channels.total(widths["kept"]) / self._channels.total(widths["dense"]),
            "macs": {key: round(self._macs.total(kept)) for key, kept in widths.items()},
            "params": {key: round(self._params.total(kept)) for key, kept in widths.items()},
            "speedup": self.plan and self.plan["speedup"],
        }

    def details(self) -> dict[str, Any]:
        graph, sizes, kept = self.graph, self.graph.sizes, self.kept
        macs, params = (cost.marginal(sizes) * sizes / cost.total(sizes) for cost in (self._macs, self._params))
        groups = [
            {
                "name": group.name,
                "layers": list(group.layers),
                "width": group.width,
                "kept": int(kept[index]) * group.channels_per_unit,
                "minimum": int(self._ladder.minimum[index]) * group.channels_per_unit,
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
        protected = [asdict(entry) | {"layers": list(entry.layers)} for entry in self._analysis.protected]
        return {"groups": groups, "layers": layers, "protected": protected}

    def _widths(self) -> dict[str, int]:
        return {group.name: len(group.units) for group in self.graph.groups}

    def state_dict(self) -> dict[str, Any]:
        return {"groups": self._widths(), "keep": torch.from_numpy(self.keep.copy()), "plan": self.plan}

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
        self._set_keep(torch.cat(keep).numpy())
        self.plan = state["plan"] if list(saved) == list(widths) else None
