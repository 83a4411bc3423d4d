"""What a fit may change in one layer: the weights that stay, and whatever shifts its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from prune_kit.calibration.gram import Gram, has_gram
from prune_kit.calibration.layer_calls import bias_argument, uses_as_stored, weight_argument
from prune_kit.graph.tape import Stored, Tape
from prune_kit.model.layers import Layer
from prune_kit.recovery.solver import solve


class Unknowns:
    """Rows and input channels that are gone are left out, where groups allow. `channels` is None where they don't."""

    def __init__(self, layer: Layer, free: Tensor, tensors: Mapping[str, Tensor], tape: Tape) -> None:
        self.layer, self.weight, free = layer, layer.outputs_first(tensors[layer.weight]), layer.outputs_first(free)
        self.rows, self.channels = torch.arange(len(free), device=free.device), None
        if layer.groups == 1:
            self.rows, self.channels = (free.transpose(0, axis).flatten(1).any(1).nonzero()[:, 0] for axis in (0, 1))
        self._block = (self.rows,) if self.channels is None else (self.rows[:, None], self.channels)
        self._free = free[self._block].flatten(1).unflatten(0, (layer.groups, -1))
        self.inputs = self._free.shape[2]
        self._offset = _offset(layer, tensors, tape)

    def fit(self, gram: Gram) -> None:
        """Add the change that best gives the gram's targets. Its last input is the constant 1."""
        free, targets, (inputs, damping) = self._free, gram.targets, gram.damped(self.layer.name)
        if self._offset:
            free = torch.cat([free, free.any(2, keepdim=True)], 2)
        else:
            inputs, targets, damping = inputs[:, :-1, :-1], targets[:, :, :-1], damping[:, :-1]
        change = solve(inputs, damping, targets, free).flatten(0, 1)
        if self._offset:
            self._offset[0][self.rows] += self._offset[1] * change[:, -1]
            change = change[:, :-1]
        self.weight[self._block] += change.reshape(self.weight[self._block].shape)


def free_entries(
    layers: Sequence[Layer], masks: Sequence[tuple[str, Tensor]], tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Which weights stay, for the layers that can be fitted and keep any."""
    free = {
        layer.weight: torch.ones_like(tensors[layer.weight], dtype=torch.bool) for layer in filter(has_gram, layers)
    }
    for name, mask in masks:
        if name in free:
            free[name] &= mask
    return {name: entries for name, entries in free.items() if entries.any()}


def uses_of(tape: Tape, layer: Layer) -> list[int]:
    """The steps that run the layer."""
    return [
        index
        for index, step in tape.users.get(layer.weight, ())
        if isinstance(weight := weight_argument(step.name, step.args, step.kwargs), Stored)
        and weight.name == layer.weight
        and uses_as_stored(step.name, layer)
        and step.outputs[0].bytes
    ]


def _offset(layer: Layer, tensors: Mapping[str, Tensor], tape: Tape) -> tuple[Tensor, int] | None:
    """What shifts the outputs of all the layer's runs, and its sign: a bias, or the mean of a norm right after it."""
    found = set()
    for step in (tape.steps[index] for index in uses_of(tape, layer)):
        shift, sign = bias_argument(step.name, step.args, step.kwargs), 1
        reader = tape.only_reader(step.outputs[0])
        if shift is None and reader and reader.name == "batch_norm" and len(step.outputs[0].shape) == len(layer.shape):
            shift, sign = reader.argument(1, "running_mean"), -1
        fits = isinstance(shift, Stored) and tensors[shift.name].shape == (layer.shape[layer.flipped],)
        found.add((shift.name, sign) if fits else None)
    only = found.pop() if len(found) == 1 else None
    return (tensors[only[0]], only[1]) if only else None
