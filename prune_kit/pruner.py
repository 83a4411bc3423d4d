"""The public API of the engine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prune_kit.engine import Engine
from prune_kit.importance.criteria import criterion_for
from prune_kit.model.checks import check_model
from prune_kit.model.copying import plain_copy
from prune_kit.model.example import Example
from prune_kit.options import Options
from prune_kit.planning.mixed import uncalibrated
from prune_kit.training.optimizers import Attachment


class Pruner:
    """Holds the masks of one model, and leaves no hook or extra tensor on it. docs/options.md lists the options.

    Building it checks the options and the target's reach, rehearses the shrink, and changes nothing.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any = None,
        *,
        example_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._engine = Engine(model, Example.for_model(model, example_inputs, example_kwargs), Options.parse(options))
        self._engine.time_ahead()

    @property
    def progress(self) -> float:
        return self._engine.progress

    @property
    def filter_sums(self) -> Mapping[str, Tensor]:
        """The [K, C] sums of |w| that the latest `step` saw, by layer name."""
        return self._engine.filter_sums

    @property
    def protected(self) -> dict[str, str]:
        """Why each layer's channels, or each layer, stay whole."""
        return {entry["name"]: entry["reason"] for entry in self._engine.strategy.details()["protected"]}

    def summary(self) -> dict[str, Any]:
        """Costs, groups, layers and what is protected, as plain values fit for JSON."""
        return self._engine.summary()

    def step(self, progress: float, *, calibration: Iterable[Any] | None = None) -> None:
        """Score the weights, and zero in place as many as take the model `progress` (0 to 1) of the way to its target.

        Masks only grow. With `calibration`, an iterable of input batches, the weights that stay are refitted.
        """
        self._engine.step(progress, calibration=calibration)

    def attach(self, optimizer: Optimizer) -> Attachment:
        """Zero the pruned weights again after each of the optimizer's steps, until `.remove()` on the result."""
        return self._engine.attach(optimizer)

    def mask_gradients(self) -> None:
        """Zero the pruned weights' gradients, which would otherwise use up the norm that clipping allows.

        A filter of zeros before a norm gets one that is hundreds of times the rest. A pruned channel passes none on.
        """
        self._engine.mask_gradients()

    def penalty(self) -> Tensor:
        """A group-lasso term to scale and add to the loss. It traces with `fullgraph=True`."""
        return self._engine.penalty()

    def shrink(self) -> Any:
        """A smaller copy of the model, checked against the masked one. Granularities but "channel" keep the shapes."""
        return self._engine.shrink()

    def shrink_in_place(self) -> None:
        """Shrink the live model, and the state of the attached optimizers with it, so that training goes on faster."""
        self._engine.shrink_in_place()

    def snapshot(self) -> None:
        """Remember the model's parameters and buffers for `rewind`."""
        self._engine.snapshot()

    def rewind(self) -> None:
        """Put the weights that are still kept back to their values at `snapshot`, as for a lottery ticket."""
        self._engine.rewind()

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only, so that it loads with `weights_only=True`."""
        return self._engine.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the masks and apply them. A model that had shrunk in place does so again; load its weights next."""
        self._engine.load_state_dict(state)


class EnginePruner(Pruner):
    """The public API around an engine that exists already."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine


def pruned_copy(
    model: nn.Module,
    example_inputs: Any,
    calibration: Iterable[Any] | None,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Engine:
    """The engine that has shrunk a copy of `model`. Ctrl-C during the recovery ends only that."""
    check_model(model)
    with torch.inference_mode(False):  # or the copy could never be trained
        working, parsed = plain_copy(model), Options.parse(options)
        if calibration is None and parsed.calibrated_dimensions:
            raise uncalibrated(parsed)
        if criterion_for(parsed.criterion, False).needs_gradients:
            for original, duplicate in zip(model.parameters(), working.parameters()):
                duplicate.grad = original.grad
        engine = Engine(working, Example.for_model(model, example_inputs, example_kwargs), parsed)
        engine.owns_model = True
        engine.step(1.0, calibration=calibration)
        engine.shrink_in_place()
        working.zero_grad()
    return engine
