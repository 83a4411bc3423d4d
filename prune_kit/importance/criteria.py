"""The criteria. Each is one class, which scores units of channels and, if it can, kernels and single weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from prune_kit.compat.fsdp import whole
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.importance.second_order import unit_losses, weight_losses
from prune_kit.importance.units import GroupTotals, UnitScorer
from prune_kit.importance.weights import WeightScorer
from prune_kit.model.layers import Layer

CRITERIA: dict[str, Criterion] = {}


class Criterion:
    """A subclass with a `name` is a value of the option `criterion`. `l1` holds the L1 scores, as a starting point."""

    name: ClassVar[str] = ""
    estimates_loss = False  # so that it compares across groups, and can be set against what a unit costs
    needs_calibration = needs_gradients = channels_only = False
    ranks_all_layers = False  # kernels then compete globally by default
    grows_with_size = True  # a 3×3 kernel scores nine times what a 1×1 does

    def __init_subclass__(cls) -> None:
        if cls.name:
            CRITERIA[cls.name] = cls()

    def of_units(self, scorer: UnitScorer, inputs: ScoringInputs, l1: np.ndarray, keep: np.ndarray) -> np.ndarray:
        return l1

    def of_weights(self, scorer: WeightScorer, inputs: ScoringInputs, l1: Tensor) -> Tensor:
        return l1

    def across_groups(self, relative: np.ndarray, groups: GroupTotals) -> tuple[np.ndarray, np.ndarray]:
        """From scores over their group's mean, in removal order: each unit's loss, and a factor for each group."""
        return relative, np.ones_like(groups.means)


class L1(Criterion):
    name = "l1"


class PerWeight(Criterion):
    """Sums of what a function gives for each weight."""

    def __init__(self, function: Callable[[Tensor], Tensor] | None = None) -> None:
        self._function = function

    def _values(self, layer: Layer, weight: Tensor) -> Tensor:
        if self._function is None:
            return weight.float().square()
        score = self._function(whole(weight.detach()).clone())  # the function may work in place
        if not isinstance(score, Tensor) or score.shape != weight.shape:
            got = f"shape {list(score.shape)}" if isinstance(score, Tensor) else type(score).__name__
            raise ValueError(
                f"criterion must return one score for each weight: layer {layer.name!r} has shape "
                f"{list(weight.shape)}, but it returned {got}."
            )
        return score.to(weight.device, torch.float32)

    def _sums(self, scorer: UnitScorer | WeightScorer, inputs: ScoringInputs) -> Tensor:
        return scorer.reduce(list(map(self._values, scorer.layers, inputs.weights)))

    def of_units(self, scorer: UnitScorer, inputs: ScoringInputs, l1: np.ndarray, keep: np.ndarray) -> np.ndarray:
        return scorer.gather(self._sums(scorer, inputs), "scores")

    def of_weights(self, scorer: WeightScorer, inputs: ScoringInputs, l1: Tensor) -> Tensor:
        scorer.check(scores := self._sums(scorer, inputs), "scores")
        return scores.sub_(scores.min().clamp_max(0))


class L2(PerWeight):
    name = "l2"

    def of_units(self, scorer: UnitScorer, inputs: ScoringInputs, l1: np.ndarray, keep: np.ndarray) -> np.ndarray:
        return scorer.gather(self._sums(scorer, inputs).sqrt(), "scores")


class Lamp(PerWeight):
    """Each square over the sum of those at least as high (Lee et al., 2021), which compares across layers."""

    name = "lamp"
    estimates_loss = ranks_all_layers = True

    def of_weights(self, scorer: WeightScorer, inputs: ScoringInputs, l1: Tensor) -> Tensor:
        return torch.cat([self._shares(part) for part in super().of_weights(scorer, inputs, l1).split(scorer.lengths)])

    @staticmethod
    def _shares(squares: Tensor) -> Tensor:
        ascending, order = squares.sort(stable=True)
        # A parallel float scan has no fixed order on a GPU, and ranks must agree to the bit.
        remaining = ascending.cpu().flip(0).cumsum(0).flip(0).to(squares.device)
        return torch.empty_like(squares).scatter_(0, order, ascending / remaining.clamp_min(1e-30))

    def across_groups(self, relative: np.ndarray, groups: GroupTotals) -> tuple[np.ndarray, np.ndarray]:
        return groups.shares_of_rest(relative), np.ones_like(groups.means)


class Random(Criterion):
    name = "random"
    grows_with_size = False

    def of_units(self, scorer: UnitScorer, inputs: ScoringInputs, l1: np.ndarray, keep: np.ndarray) -> np.ndarray:
        return torch.rand(len(keep), generator=inputs.generator(), dtype=torch.float64).numpy()

    def of_weights(self, scorer: WeightScorer, inputs: ScoringInputs, l1: Tensor) -> Tensor:
        return torch.rand(len(l1), generator=inputs.generator()).to(l1.device)


class Taylor(Criterion):
    name = "taylor"
    estimates_loss = needs_gradients = True

    def of_units(self, scorer: UnitScorer, inputs: ScoringInputs, l1: np.ndarray, keep: np.ndarray) -> np.ndarray:
        sums = inputs.taylor.scores(inputs.weights, scorer.reduce)
        return scorer.filled_in(np.zeros_like(l1) if sums is None else scorer.gather(sums, "scores"), l1, keep)

    def of_weights(self, scorer: WeightScorer, inputs: ScoringInputs, l1: Tensor) -> Tensor:
        return scorer.filled_in(inputs.taylor.scores(inputs.weights, scorer.reduce), l1)

    def across_groups(self, relative: np.ndarray, groups: GroupTotals) -> tuple[np.ndarray, np.ndarray]:
        return groups.shares_of_rest(relative), groups.means * groups.counts


class NormScale(Criterion):
    name = "bn_scale"
    channels_only = True

    def of_units(self, scorer: UnitScorer, inputs: ScoringInputs, l1: np.ndarray, keep: np.ndarray) -> np.ndarray:
        tensors, graph = inputs.tensors(), scorer.graph
        scales = [(axis, whole(tensors[axis.tensor]).abs()) for axis in graph.axes if axis.tensor in graph.norm_scales]
        return scorer.filled_in(scorer.along_axes(scales), l1, keep)


class GeometricMedian(Criterion):
    """FPGM (He et al., 2019): a filter near the geometric median of its layer is the easiest to replace."""

    name = "fpgm"
    channels_only = True

    def of_units(self, scorer: UnitScorer, inputs: ScoringInputs, l1: np.ndarray, keep: np.ndarray) -> np.ndarray:
        tensors, distances = inputs.tensors(), []
        for axis in scorer.graph.axes:
            if (use := scorer.graph.weights.get(axis.tensor)) and axis.axis == use.output_axis:
                rows = whole(tensors[axis.tensor]).transpose(0, axis.axis).flatten(1).float()
                alive = torch.from_numpy(np.append(keep, True)[axis.units]).to(rows.device)
                distances.append((axis, torch.cdist(rows, rows[alive]).sum(1)))
        return scorer.filled_in(scorer.along_axes(distances), l1, keep)


class SecondOrder(Criterion):
    name = "second_order"
    estimates_loss = needs_calibration = True

    def of_units(self, scorer: UnitScorer, inputs: ScoringInputs, l1: np.ndarray, keep: np.ndarray) -> np.ndarray:
        assert inputs.calibration is not None
        return scorer.filled_in(unit_losses(inputs.calibration, scorer.graph, keep), l1, keep)

    def of_weights(self, scorer: WeightScorer, inputs: ScoringInputs, l1: Tensor) -> Tensor:
        assert inputs.calibration is not None
        return scorer.filled_in(scorer.reduce(weight_losses(inputs.calibration, scorer.layers)), l1)

    def across_groups(self, relative: np.ndarray, groups: GroupTotals) -> tuple[np.ndarray, np.ndarray]:
        return relative, groups.means


def criterion_for(option: str | Callable[[Tensor], Tensor] | None, calibrated: bool) -> Criterion:
    if callable(option):
        return PerWeight(option)
    return CRITERIA[option or (SecondOrder if calibrated else L1).name]
