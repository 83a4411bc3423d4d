"""The public API of the engine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prune_kit.engine import Engine
from prune_kit.engine.earlier import engine_that_may_resume
from prune_kit.engine.shrinking import shrunk_copy
from prune_kit.engine.snapshot import rewind, snapshot_of
from prune_kit.engine.state import restore, state_of
from prune_kit.importance.criteria import criterion_for
from prune_kit.model.checks import check_model
from prune_kit.model.copying import plain_copy
from prune_kit.model.example import Example
from prune_kit.options import Options
from prune_kit.options.signatures import TargetAndCutOptions, shows_options
from prune_kit.planning.mixed import uncalibrated
from prune_kit.training.optimizers import Attachment


@shows_options(TargetAndCutOptions)
class Pruner:
    """Prunes a live model step by step, inside your own training loop.

    It holds the masks, and leaves no hook or extra tensor on the model. Building it checks the options and the
    target's reach, rehearses the shrink, and changes nothing.

    Args:
        model: The model to prune in place.
        example_inputs: One input of the forward: a tensor, a tuple of arguments or a dict. It is needed for
            channels and for `keep_macs`.
        example_kwargs: Further keyword arguments of the forward.
        **options: The shared options, which docs/options.md describes.

    Raises:
        ValueError: If an option is invalid, or the target is out of reach. Where a run of an earlier release can have
            had that target, this is a warning. Unless `load_state_dict` resumes such a run, the error then comes from
            the first `step`, of the pruner or of an attached optimizer.
        TypeError: If an option is unknown, or has the wrong type.

    Example:
        >>> import prune_kit, torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
        >>> inputs, optimizer = torch.randn(16, 8), torch.optim.SGD(model.parameters(), lr=0.01)
        >>> pruner = prune_kit.Pruner(model, inputs, keep_macs=0.5)
        >>> attachment = pruner.attach(optimizer)
        >>> for progress in (0.5, 1.0):
        ...     pruner.step(progress)
        ...     optimizer.zero_grad()
        ...     model(inputs).square().mean().backward()
        ...     optimizer.step()
        >>> pruner.shrink()[0].out_features
        32
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any = None,
        *,
        example_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[TargetAndCutOptions],
    ) -> None:
        example = Example.for_model(model, example_inputs, example_kwargs)
        self._engine = engine_that_may_resume(model, example, Options.parse(options))

    @property
    def progress(self) -> float:
        """How far the model is on the way to its target, from 0 to 1."""
        return self._engine.progress

    @property
    def filter_sums(self) -> Mapping[str, Tensor]:
        """The [K, C] sums of |w| that the latest `step` saw, by layer name."""
        return self._engine.scorer.filter_sums

    @property
    def protected(self) -> dict[str, str]:
        """Why each layer's channels, or each layer, stay whole."""
        return {entry["name"]: entry["reason"] for entry in self._engine.strategy.details()["protected"]}

    def summary(self) -> dict[str, Any]:
        """Describe the cut so far.

        Returns:
            Costs, groups, layers, drift and what is protected, as plain values fit for JSON.
        """
        return self._engine.summary()

    def step(self, progress: float, *, calibration: Iterable[Any] | None = None) -> None:
        """Score the weights, and zero the lowest in place. Masks only grow. After an error, nothing has changed.

        Args:
            progress: How far to go towards the target, from 0 to 1.
            calibration: Input batches or a DataLoader. With it, the weights that stay are refitted.

        Raises:
            ValueError: If `progress` is out of range, or the criterion or a dimension lacks the data that it needs.
        """
        self._engine.step(progress, calibration=calibration)

    def attach(self, optimizer: Optimizer) -> Attachment:
        """Zero the pruned weights again after each step of an optimizer.

        Args:
            optimizer: One that updates the model. Attach each of them.

        Returns:
            A handle whose `remove()` ends this.
        """
        return self._engine.attach(optimizer)

    def mask_gradients(self) -> None:
        """Zero the pruned weights' gradients, which would otherwise use up the norm that clipping allows.

        Call it before clipping: the gradient of a zeroed filter before a norm can be hundreds of times the others.
        Pruned channels need no such call.
        """
        self._engine.mask_gradients()

    def penalty(self) -> Tensor:
        """Compute the group-lasso term. It traces with `fullgraph=True`.

        Returns:
            A scalar to scale and add to the loss.

        Raises:
            ValueError: If the model is sharded.
        """
        return self._engine.penalty()

    def shrink(self) -> Any:
        """Remove what is masked from a copy of the model.

        Returns:
            The smaller copy. At any granularity but "channel", it keeps its shapes and has zeros.

        Raises:
            RuntimeError: If the copy would compute something other than the masked model does.
        """
        return shrunk_copy(self._engine.live)

    def shrink_in_place(self) -> None:
        """Shrink the live model, and the attached optimizers' state with it, so that training goes on faster.

        Raises:
            RuntimeError: If the progress is below 1, or the result would differ from the masked model.
            ValueError: If the model is sharded.
        """
        self._engine.shrink_in_place()

    def snapshot(self) -> None:
        """Remember the model's parameters and buffers for `rewind`."""
        self._engine.snapshot = snapshot_of(self._engine.live)

    def rewind(self) -> None:
        """Put the weights that are still kept back to their values at `snapshot`, as for a lottery ticket.

        Raises:
            RuntimeError: If there is no snapshot.
        """
        rewind(self._engine.live, self._engine.snapshot)

    def state_dict(self) -> dict[str, Any]:
        """Collect the masks and the progress, for a checkpoint.

        Returns:
            Tensors and plain values only, so that they load with `weights_only=True`.
        """
        return state_of(self._engine)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the masks and apply them. A model that had shrunk in place does so again; load its weights next.

        Args:
            state: What `state_dict` returned, in this release or an earlier one.

        Raises:
            ValueError: If the state is for another model, or for options that this pruner can't go on from.
        """
        restore(self._engine, state)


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
        engine = Engine(working, Example.for_model(model, example_inputs, example_kwargs), parsed, owns_model=True)
        engine.step(1.0, calibration=calibration)
        engine.shrink_in_place()
        working.zero_grad()
    return engine
