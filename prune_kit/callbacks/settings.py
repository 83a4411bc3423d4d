"""The callback's options, checked when they are given."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prune_kit.callbacks.ramp import Ramp
from prune_kit.importance.criteria import criterion_for
from prune_kit.options import Options, check_count, check_number


def with_layer_types(options: Mapping[str, Any]) -> dict[str, Any]:
    """In a config, a type such as torch.nn.Conv2d among the patterns is read as plain text."""

    def resolved(pattern: Any) -> Any:
        if not (isinstance(pattern, str) and pattern.startswith("torch.nn.")):
            return pattern
        try:
            return pkgutil.resolve_name(pattern)
        except (ImportError, AttributeError, ValueError) as error:
            raise ImportError(f"{pattern} can't be imported: {error}") from error

    found = dict(options)
    if isinstance(ignore := options.get("ignore"), str | list):
        found["ignore"] = [resolved(one) for one in ([ignore] if isinstance(ignore, str) else ignore)]
    if isinstance(limits := options.get("max_sparsity"), Mapping):
        found["max_sparsity"] = {resolved(pattern): limit for pattern, limit in limits.items()}
    return found


@dataclass(frozen=True, kw_only=True)
class Settings:
    """PruningCallback describes each. `network` is its `module`."""

    options: Options
    ramp: Ramp
    network: str
    shrink_at_target: bool
    penalty: float
    calibration_batches: int | None
    distill: float
    rewind_epoch: int | None
    verbose: bool

    def __post_init__(self) -> None:
        for name in ("penalty", "distill"):
            check_number(name, getattr(self, name), lambda value: value >= 0, "at least 0")
        for name in ("rewind_epoch", "calibration_batches"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 0)
        options = self.options
        if self.shrink_at_target and options.granularity != "channel":
            raise ValueError("shrink_at_target needs granularity='channel': no other changes a layer's shape.")
        if criterion_for(options.criterion, False).needs_calibration and not self.calibration_batches:
            raise ValueError(f"criterion={options.criterion!r} needs calibration_batches.")
        if self.needs_calibration and self.calibration_batches == 0:
            raise ValueError(f"{self.needs_calibration} needs calibration batches, so leave out calibration_batches=0.")

    @property
    def cuts(self) -> bool:
        """Whether the target removes anything. If not, the run must train exactly as it would with no callback."""
        return self.options.fraction_kept < 1

    @property
    def needs_calibration(self) -> str | None:
        """The option that needs calibration batches, if any does."""
        if self.options.calibrated_dimensions:
            return f"dimensions={self.options.calibrated_dimensions}"
        return "recover" if self.options.recover else None

    @property
    def reshaping(self) -> str | None:
        """The option that changes the live model's shapes."""
        if self.shrink_at_target:
            return "shrink_at_target"
        return next((f"The dimension {name!r}" for name in self.options.live_dimensions), None)

    @property
    def method_is_open(self) -> bool:
        """Whether nothing that was given says when or how to cut."""
        given = (self.calibration_batches, self.options.criterion, self.options.scope, self.rewind_epoch)
        by_channel = self.options.granularity == "channel"
        return given == (None,) * 4 and not self.penalty and self.ramp.is_default and by_channel

    @property
    def needing_whole_weights(self) -> dict[str, Any]:
        """The options that can't serve a sharded model, with their values."""
        own = {name: getattr(self, name) for name in ("shrink_at_target", "calibration_batches", "distill", "penalty")}
        dimensions = self.options.calibrated_dimensions
        return own | {
            "speedup": self.options.speedup,
            "recover": self.options.recover,
            f"dimensions={dimensions}": dimensions,
        }
