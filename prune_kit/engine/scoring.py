"""What an event ranks the live weights by."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from prune_kit.calibration.batches import Batches
from prune_kit.engine.live import LiveModel
from prune_kit.importance.criteria import Criterion, criterion_for
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.importance.taylor import TaylorSums
from prune_kit.model.layers import check_finite
from prune_kit.options import Options


class Scorer:
    """It holds the latest sums, the gradients since the latest event, and a seed that differs for each event."""

    def __init__(self, live: LiveModel, options: Options) -> None:
        self._live, self._criterion = live, options.criterion
        self._needs_gradients = criterion_for(options.criterion, False).needs_gradients
        # Ranks are often seeded apart, and must still draw the same random scores.
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.seed, self.events = 0 if distributed else torch.initial_seed(), 0
        self.taylor = TaylorSums()
        self.filter_sums: Mapping[str, Tensor] = {}

    @property
    def can_score(self) -> bool:
        return not self._needs_gradients or self.taylor.total is not None

    def sums(self) -> Tensor | None:
        """One call of the op for all convs, and for whatever else the strategy scores by (K,C) sums."""
        if not self._live.tensors.summed:
            return None
        flat, self.filter_sums = self._live.tensors.sums()
        return flat

    def check_weights(self) -> None:
        """Renew the sums, and raise if they show a weight that is not finite."""
        if (flat := self.sums()) is not None and not flat.sum().isfinite():
            check_finite(self._live.tensors.summed, list(self.filter_sums.values()), "weights")

    def criterion(self, calibrated: bool) -> Criterion:
        criterion = criterion_for(self._criterion, calibrated)
        if criterion.needs_calibration and not calibrated:
            raise ValueError(f"criterion={criterion.name!r} needs calibration batches.")
        if not self.can_score and all(weight.grad is None for weight in self._live.tensors.weights()):
            raise ValueError(
                f"criterion={criterion.name!r} needs gradients, so it serves a training run. In your own loop, attach "
                "the optimizer and train, or call backward."
            )
        return criterion

    def inputs(self, batches: Batches | None = None) -> ScoringInputs:
        """From the weights as they are now."""
        tensors = self._live.tensors
        own = tensors.of_the_strategy(self.sums())
        return ScoringInputs(tensors.by_name, tensors.weights(), own, self.taylor, self.seed + self.events, batches)

    def observe_gradients(self, optimizer: Optimizer) -> None:
        if self._needs_gradients:
            own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            weights = self._live.tensors.weights()
            gradients = [weight.grad if id(weight) in own else None for weight in weights]
            with torch.no_grad():
                self.taylor.observe(weights, gradients, self._live.strategy.reduce)

    def end_event(self) -> None:
        self.events, self.taylor = self.events + 1, TaylorSums()
