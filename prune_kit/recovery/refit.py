"""Refits the weights that stay, layer by layer, so that each layer's output comes back to what it was."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.layers import Layer
from prune_kit.model.naming import named_tensors
from prune_kit.ops import apply_masks_
from prune_kit.recovery.batches import Batches
from prune_kit.recovery.gram import Gram, has_gram
from prune_kit.recovery.layer_calls import Enough, LayerCall, LayerWatcher
from prune_kit.recovery.norms import update_norms

MOST_ITERATIONS = 200
TOLERANCE = 1e-4


def refit(batches: Batches, layers: Sequence[Layer], masks: Sequence[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """New values, by name, for the tensors that change.

    Each layer is fed by the pruned and refitted layers before it, so it also makes up for their errors.
    """
    pruned = scratch_copy(batches.reference)
    tensors = named_tensors(pruned)
    apply_masks_([tensors[name] for name, _ in masks], [mask for _, mask in masks])
    by_name = {layer.weight: layer for layer in layers if has_gram(layer)}
    runs: Counter[str] = Counter()
    LayerWatcher(pruned, by_name).run(next(batches.calls()), lambda use: runs.update([use.weight]))

    changed: dict[str, Tensor] = {}
    for name in tqdm(runs, desc="Refitting", unit="layer", leave=False, delay=2, disable=None):
        free = torch.ones_like(tensors[name], dtype=torch.bool)
        for masked, mask in masks:
            if masked == name:
                free &= mask
        changed |= _refit_layer(batches, pruned, by_name[name], runs[name], free)
    return changed | update_norms(batches, pruned)


def _uses(tap: LayerWatcher, call: Example, count: int) -> list[LayerCall]:
    seen: list[LayerCall] = []

    def keep(use: LayerCall) -> None:
        if len(seen) + 1 == count:
            seen.append(use)
            raise Enough
        # The forward goes on, and may overwrite these.
        arguments = use.arguments | {"input": use.arguments["input"].clone()}
        seen.append(LayerCall(use.weight, use.op, arguments, use.output.clone(), use.after_selection))

    tap.run(call, keep)
    return seen


def _refit_layer(batches: Batches, pruned: nn.Module, layer: Layer, count: int, free: Tensor) -> dict[str, Tensor]:
    tensors = named_tensors(pruned)
    weight = tensors[layer.weight]
    # Leave out the rows and input channels that are gone, where groups allow.
    dense = layer.groups == 1
    rows = free.flatten(1).any(1).nonzero()[:, 0] if dense else None
    channels = free.transpose(0, 1).flatten(1).any(1).nonzero()[:, 0] if dense else None
    gram, bias = Gram(), None
    taps = LayerWatcher(batches.reference, [layer.weight]), LayerWatcher(pruned, [layer.weight])
    for call in batches.calls():
        wanted = _uses(taps[0], call, count)
        if wanted and wanted[0].after_selection:
            actual = [_on_same_input(use, weight) for use in wanted]
        else:
            actual = _uses(taps[1], call, count)
        for original, use in zip(wanted, actual):
            bias = next((name for name, tensor in tensors.items() if tensor is use.arguments.get("bias")), None)
            errors, start = use.as_rows(original.output - use.output), 0
            errors = errors if rows is None else errors[:, rows]
            for patches in use.patches(channels):
                if bias:
                    patches = torch.cat([patches, torch.ones_like(patches[:, :1])], 1)
                gram.add(patches, errors[:, :, start : start + patches.shape[2]])
                start += patches.shape[2]
    if not gram.rows:
        return {}

    row_index = torch.arange(len(weight), device=weight.device) if rows is None else rows
    block = (row_index,) if channels is None else (row_index[:, None], channels)
    unknown = free[block].reshape(layer.groups, -1, math.prod(free[block].shape[1:]))
    if bias:
        unknown = torch.cat([unknown, unknown.any(2, keepdim=True)], 2)
    change = solve(gram.inputs, gram.damping(layer.name), gram.targets, unknown).flatten(0, 1)
    if bias:
        tensors[bias][row_index] += change[:, -1]
        change = change[:, :-1]
    weight[block] += change.reshape(weight[block].shape)
    return {name: tensors[name] for name in (layer.weight, bias) if name}


def _on_same_input(use: LayerCall, weight: Tensor) -> LayerCall:
    """The masked layer on the original's input. Its bias is the original's, so that is not refitted."""
    arguments = use.arguments | {"weight": weight}
    return LayerCall(use.weight, use.op, arguments, use.op(**arguments), True)


def solve(gram: Tensor, damping: Tensor, targets: Tensor, unknown: Tensor) -> Tensor:
    """Solve `x (gram + diag(damping)) = targets` for the entries of each row of x that are `unknown`; others are 0.

    Conjugate gradients serve all rows at once even though each has its own mask, where a factorisation would not.
    """
    damping = damping[:, None]
    scale = unknown / (gram.diagonal(dim1=1, dim2=2)[:, None] + damping)
    solution, residual = torch.zeros_like(targets), targets.clone()
    direction = residual * scale
    size = start = (residual * direction).sum(2, keepdim=True)
    for iteration in range(MOST_ITERATIONS):
        unsolved = size > start * TOLERANCE**2
        if iteration % 10 == 0 and not unsolved.any():  # asking waits for the GPU
            break
        image = direction @ gram + direction * damping
        curvature = (direction * image).sum(2, keepdim=True)
        length = torch.where(unsolved & (curvature > 0), size / curvature, 0)
        solution += length * direction
        residual -= length * image
        previous, size = size, (residual.square() * scale).sum(2, keepdim=True)
        direction = residual * scale + torch.where(unsolved, size / previous, 0) * direction
    return solution
