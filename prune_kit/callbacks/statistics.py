"""BatchNorm's running statistics trail weights that are still moving, and a refit would keep that error for good."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from prune_kit.compat.pytorch import BatchNorm
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.naming import is_within, named_modules


def refresh_statistics(network: nn.Module, calls: Iterable[Example], outside: Collection[str]) -> None:
    """Give the norms that are training the mean of their statistics over `calls`. Frozen ones keep theirs."""
    norms: dict[str, Any] = {
        name: module
        for name, module in named_modules(network).items()
        if isinstance(module, BatchNorm)
        and module.training
        and module.track_running_stats
        and module.running_mean is not None
        and not is_within(name, outside)
    }
    if not norms:
        return
    twins: dict[str, Any] = named_modules(stand_in := scratch_copy(network))
    for name in norms:
        twins[name].reset_running_stats()
        twins[name].train().momentum = None
    for call in calls:
        call.run(stand_in)
    for name, norm in norms.items():
        twin = twins[name]
        if twin.num_batches_tracked and twin.running_var.isfinite().all():  # a head for training alone has not run
            norm.running_mean.copy_(twin.running_mean)
            norm.running_var.copy_(twin.running_var)
