"""Lets the weights that stay in a layer stand in for those that it has lost, on the dense model's inputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.gram import Gram
from prune_kit.calibration.moments import input_grams
from prune_kit.model.layers import Layer
from prune_kit.recovery.folding import Folding
from prune_kit.recovery.unknowns import Unknowns, free_entries


def compensate(
    batches: Batches, pruned: nn.Module, layers: Sequence[Layer], masks: Sequence[tuple[str, Tensor]]
) -> None:
    """Change `pruned`, a masked copy of the reference, in place. This needs no pass over the data of its own."""
    folding = Folding(batches.reference, pruned, layers, masks)
    dense, tensors = folding.dense, folding.pruned
    free = free_entries(layers, folding.masks, tensors)
    tape = folding.tape(batches.first) if folding.normed else batches.tape
    cut = [layer for layer in layers if layer.weight in free and _loses_inputs(layer.outputs_first(free[layer.weight]))]
    for layer, moments in input_grams(batches, cut):
        unknowns = Unknowns(layer, free[layer.weight], tensors, tape)
        lost = layer.outputs_first(dense[layer.weight] - tensors[layer.weight])[unknowns.rows]
        across = moments.inputs
        columns = torch.arange(across.shape[1], device=lost.device)
        if unknowns.channels is not None:
            columns = torch.cat([columns[:-1].view(lost.shape[1], -1)[unknowns.channels].flatten(), columns[-1:]])
        lost = lost.flatten(1).unflatten(0, (layer.groups, -1))
        across = across.gather(2, columns.expand(*across.shape[:2], -1))  # twice as fast as indexing, on a CPU
        unknowns.fit(Gram.of(moments.rows, across[:, columns], lost @ across[:, :-1]))
    folding.unfold()


def _loses_inputs(free: Tensor) -> bool:
    """A layer that loses only whole outputs has nothing to make up for."""
    rows = free.flatten(1)
    return bool((rows.any(1) & ~rows.all(1)).any())
