"""Removing what is masked, from a copy or from the live model. Both first check that no output changes."""

from __future__ import annotations

from typing import Any

from torch import nn

from prune_kit.compat.collectives import alone
from prune_kit.engine.live import LiveModel
from prune_kit.model.copying import plain_copy
from prune_kit.model.naming import named_tensors
from prune_kit.model.rollback import Rollback
from prune_kit.storage.pretrained.saving import take_over_saving


def shrunk_copy(live: LiveModel) -> Any:
    smaller = plain_copy(live.model)
    if not live.shrunk:
        live.mask(named_tensors(smaller))
        _check(live, smaller)
        live.strategy.plan().apply(smaller)
    take_over_saving(smaller)
    return smaller


def shrink_live_model(live: LiveModel) -> None:
    if live.sharded:
        raise ValueError("A sharded model can't shrink in place. shrink() gathers a smaller copy.")
    _check(live, live.model)
    with Rollback() as undo:
        undo.keep_values(live.tensors.masked())
        live.keep_structure(undo)
        live.cut()


def _check(live: LiveModel, model: nn.Module) -> None:
    with alone():  # the forward may call collectives, and the other ranks need not be shrinking
        live.strategy.check_shrink(model)
