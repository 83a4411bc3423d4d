"""Refitting under weight norm: the weight that a layer computes is fitted, and then stored as its two parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.graph.call import op_name
from prune_kit.graph.tape import Tape
from prune_kit.model.example import Example
from prune_kit.model.layers import Layer, folded
from prune_kit.model.naming import named_tensors


class Folding:
    """Both models' tensors, and the masks, with each computed weight under the name of its direction."""

    def __init__(
        self, dense: nn.Module, pruned: nn.Module, layers: Sequence[Layer], masks: Sequence[tuple[str, Tensor]]
    ) -> None:
        self._model, self._stored = dense, named_tensors(pruned)
        self.normed = {layer.weight: layer.magnitude for layer in layers if layer.magnitude}
        self.dense, self.pruned = folded(named_tensors(dense), layers), folded(self._stored, layers)
        directions = {magnitude.name: name for name, magnitude in self.normed.items()}
        self.masks = [(directions.get(name, name), mask) for name, mask in masks]

    def tape(self, call: Example) -> Tape:
        tensors = named_tensors(self._model)
        return _FoldedTape(self._model, call, {id(tensors[name]) for name in self.normed})

    def unfold(self) -> None:
        """Store the pruned weights. A slice of zeros keeps its direction, since a norm of zero can't be divided by."""
        for name, (magnitude, axis) in self.normed.items():
            norms = torch.norm_except_dim(self.pruned[name], 2, axis)
            self._stored[name].copy_(torch.where(norms > 0, self.pruned[name], self._stored[name]))
            self._stored[magnitude].copy_(norms)


class _FoldedTape(Tape):
    def __init__(self, model: nn.Module, example: Example, directions: set[int]) -> None:
        self._directions, self._computed = directions, list[Tensor]()
        super().__init__(model, example)
        self._computed.clear()

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op_name(func) != "weight_norm" or id(args[0]) not in self._directions:
            return super().handle(func, args, kwargs)
        self._computed.append(weight := func(*args, **kwargs))  # held, so that no other tensor gets its id
        self._stored[id(weight)] = self._stored[id(args[0])]
        return weight
