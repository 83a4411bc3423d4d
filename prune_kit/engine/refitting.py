"""An event with calibration data: it chooses the masks, and finds the weights that make up for them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.judge import Judge
from prune_kit.engine.live import LiveModel
from prune_kit.engine.scoring import Scorer
from prune_kit.model.copying import light_copy, scratch_copy
from prune_kit.model.layers import check_finite
from prune_kit.options import Options
from prune_kit.recovery.repair import Repair, Repaired


class Refit(NamedTuple):
    """`changes` are the new values of the tensors that change, by name."""

    changes: dict[str, Tensor]
    drift: dict[str, Any] | None
    was_interrupted: bool


class Refitter:
    """It writes nothing to the live model. If that is our own copy, Ctrl-C merely ends a recovery."""

    def __init__(self, live: LiveModel, scorer: Scorer, options: Options, *, owns_model: bool) -> None:
        self._live, self._scorer, self._options, self._owns_model = live, scorer, options, owns_model

    def batches(self, calibration: Iterable[Any]) -> Batches:
        live, options = self._live, self._options
        reference = light_copy(live.model) if self._owns_model else scratch_copy(live.model)
        return Batches(calibration, live.analysis.example, reference, options.task, options.effort)

    def repair(self, batches: Batches) -> Repair:
        layers, frozen = self._live.strategy.refitted, self._live.analysis.ignored
        return Repair(batches, layers, frozen, self._options.recover, survives_ctrl_c=self._owns_model)

    def select(self, progress: float, calibration: Iterable[Any]) -> Refit:
        """The caller restores the strategy's masks if this raises."""
        strategy, scorer = self._live.strategy, self._scorer
        if self._live.sharded:
            raise ValueError("calibration can't be used with a sharded model.")
        check_finite(strategy.layers, self._live.tensors.weights(), "weights")
        with torch.inference_mode(False), torch.no_grad():  # scoring and recovery need gradients
            batches, restore = self.batches(calibration), strategy.restorer()

            def attempt() -> tuple[Repair, Repaired]:
                restore()
                repair = self.repair(batches)
                return repair, strategy.repaired(progress, scorer.criterion(True), scorer.inputs(batches), repair)

            repair, result = batches.retrying(attempt)
            batches.grams.clear()
            changes, drift = repair.changes(result), Judge(batches).drift(result.model)
        return Refit(changes, asdict(drift) if drift else None, repair.was_interrupted)
