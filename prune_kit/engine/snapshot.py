"""The values that the weights go back to, as for a lottery ticket."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from prune_kit.compat.fsdp import local, local_rows, whole
from prune_kit.engine.live import LiveModel


def snapshot_of(live: LiveModel) -> dict[str, Tensor]:
    return {name: whole(tensor.detach()).to("cpu", copy=True) for name, tensor in live.tensors.by_name().items()}


@torch.no_grad()
def rewind(live: LiveModel, snapshot: Mapping[str, Tensor] | None) -> None:
    if snapshot is None:
        raise RuntimeError("There is nothing to rewind to: call snapshot() first.")
    tensors = live.tensors.by_name()
    for name, values in snapshot.items():
        # A table of positions may have been resampled since. One that has its new size already stays as it is.
        local(tensors[name]).copy_(local_rows(tensors[name], live.applied.edited(name, values)))
    live.apply_masks()
