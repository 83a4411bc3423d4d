"""The masks that switch channels off: a byte for each channel, shared by the tensors that it runs through."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from prune_kit.compat.fsdp import local, local_rows, whole
from prune_kit.graph.groups import Graph
from prune_kit.model.layers import Layer
from prune_kit.ops import apply_masks_


def rescale_magnitudes(
    tensors: Mapping[str, Tensor], layers: Sequence[Layer], masks: Sequence[tuple[str, Tensor]]
) -> None:
    """Call before new masks apply. Weight norm would otherwise scale up what is left of a direction."""
    for layer in layers:
        if layer.magnitude is not None:
            direction, magnitude = whole(tensors[layer.weight]), tensors[layer.magnitude.name]
            left = math.prod((mask for name, mask in masks if name == layer.weight), start=direction)
            before, after = (torch.norm_except_dim(values, 2, layer.magnitude.axis) for values in (direction, left))
            local(magnitude).mul_(local_rows(magnitude, after / before))


class ChannelMasks:
    """Zeroed columns make a channel add nothing downstream. Zeroed rows, biases and norm scales make it zero.

    Statistics and bare parameters need no mask, and a zero variance would be harmful.
    """

    def __init__(self, graph: Graph) -> None:
        zeroed = graph.weights.keys() | graph.biases | graph.norm_scales
        normed = {(name, magnitude.axis) for name, magnitude in graph.magnitudes.items()}  # the magnitude is zeroed
        axes = [axis for axis in graph.axes if axis.tensor in zeroed and (axis.tensor, axis.axis) not in normed]
        self.names = [axis.tensor for axis in axes]
        distinct = {axis.units.tobytes(): axis.units for axis in axes}
        place = {key: index for index, key in enumerate(distinct)}
        self._units = np.concatenate(list(distinct.values()))
        self._lengths = [len(units) for units in distinct.values()]
        self._places = [place[axis.units.tobytes()] for axis in axes]
        self._shapes = [
            [-1 if other == axis.axis else 1 for other in range(len(graph.shapes[axis.tensor]))] for axis in axes
        ]

    def flat(self, keep: np.ndarray) -> Tensor:
        return torch.from_numpy(np.append(keep, True).take(self._units))  # FIXED is -1

    def views(self, flat: Tensor) -> list[Tensor]:
        masks = flat.split(self._lengths)
        return [masks[place].view(shape) for place, shape in zip(self._places, self._shapes)]

    def apply_once(self, tensors: Mapping[str, Tensor], keep: np.ndarray) -> None:
        """Mask those of the graph's tensors that are among `tensors`."""
        masks = self.views(self.flat(keep).to(next(iter(tensors.values())).device))
        present = [(tensors[name].detach(), mask) for name, mask in zip(self.names, masks) if name in tensors]
        apply_masks_([tensor for tensor, _ in present], [mask for _, mask in present])
