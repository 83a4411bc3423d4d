"""Gives a pruned layer its size back, where a BatchNorm hides the change.

Behind a BatchNorm, SGD's real step on a weight goes with 1/‖w‖². Pruning lowers ‖w‖, and so raises the learning rate
of a model that has just been hurt, until the loss spikes and the early layers are ruined.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from prune_kit.copying import scratch_copy
from prune_kit.equivalence import enter_training
from prune_kit.example import Example
from prune_kit.graph.call import op_name, tensors_in
from prune_kit.graph.layer_rules import WEIGHTED_OPS
from prune_kit.naming import named_tensors
from prune_kit.sharding import local, whole

POWER = 1.0
_NORM_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")


class Normed(NamedTuple):
    """The names of the tensors of a layer, and of the one BatchNorm that reads its result."""

    weight: str
    bias: str | None
    mean: str
    variance: str
    eps: float


class _Readers(TorchFunctionMode):
    """Notes every use of each named tensor: as part of a layer with its norm, or otherwise (None)."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        self._made_by = WeakTensorKeyDictionary()
        self.uses: dict[str | None, set[Normed | None]] = defaultdict(set)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, name, rest = func(*args, **(kwargs or {})), op_name(func), (args, kwargs)
        if name == "batch_norm":
            given = dict(zip(_NORM_ARGUMENTS, args)) | (kwargs or {})
            mean, variance = (self._names.get(id(given.get(key))) for key in ("running_mean", "running_var"))
            if mean and variance and "eps" in given and (layer := self._made_by.get(given["input"])):
                for part in (*layer, mean, variance):
                    self.uses[part].add(Normed(layer[0], layer[1], mean, variance, given["eps"]))
                return output
        elif name in WEIGHTED_OPS:
            given = dict(zip(("input", "weight", "bias"), args)) | (kwargs or {})
            weight, bias = (self._names.get(id(given.get(key))) for key in ("weight", "bias"))
            if weight and (bias or given.get("bias") is None):
                self._made_by[output], rest = (weight, bias), given["input"]
        if any(True for _ in tensors_in(output)) or name == "__setitem__":
            self.read(rest)
        return output

    def read(self, values: Any) -> None:
        for tensor in tensors_in(values):
            for name in self._made_by.get(tensor, [self._names.get(id(tensor))]):
                self.uses[name].add(None)


def normed_layers(model: nn.Module, example: Example, training: list[Example]) -> list[Normed]:
    """The layers whose result goes into one BatchNorm and nowhere else, in `example` and in the `training` calls."""
    copy = scratch_copy(model)
    readers = _Readers(copy)

    def watch(call: Example) -> None:
        def watched(model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            with readers:
                readers.read(call.call(model, *args, **kwargs))

        Example(call.args, call.kwargs, watched).run(copy)

    watch(example)
    enter_training(copy)
    for call in training:
        watch(call)
    uses = readers.uses
    found = dict.fromkeys(layer for name in list(uses) for layer in uses[name] if layer)
    return [layer for layer in found if all(uses[name] == {layer} for name in layer[:4] if name)]


def size_of(weight: Tensor) -> Tensor:
    return whole(torch.linalg.vector_norm(weight.detach().float()))


def factor_back_to(size: Tensor, weight: Tensor) -> Tensor:
    return ((size / size_of(weight)) ** POWER).nan_to_num(1.0, 1.0)


@torch.no_grad()
def rescale(tensors: Mapping[str, Tensor], factors: Mapping[Normed, Tensor]) -> None:
    """Multiply each layer by its factor, and make its norm's statistics undo that."""
    for layer, factor in factors.items():
        if layer.weight in tensors:
            factor = factor.to(tensors[layer.weight].device)
            for name in filter(None, (layer.weight, layer.bias, layer.mean)):
                local(tensors[name]).mul_(factor)
            variance = tensors[layer.variance]
            variance.copy_(((variance + layer.eps) * factor.square() - layer.eps).clamp_min(0))
