"""The weights of a model's layers, and their sums from the fused op."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from prune_kit.compat.fsdp import all_rows, is_sharded, local, whole
from prune_kit.compat.pytorch import Conv, WeightNormStep, own_children, own_parameters, pre_hooks
from prune_kit.model.naming import is_within, layer_name, named_modules
from prune_kit.ops import FilterSums, filter_l1


class Magnitude(NamedTuple):
    """The magnitude tensor of weight norm, which has the norm of each slice along `axis`, or a single norm for -1."""

    name: str
    axis: int


@dataclass(frozen=True)
class Layer:
    weight: str
    shape: tuple[int, ...]
    groups: int = 1
    transposed: bool = False
    magnitude: Magnitude | None = None

    @property
    def name(self) -> str:
        return layer_name(self.weight)

    @property
    def pairs(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def flipped(self) -> bool:
        """Whether it is a matrix that is stored as [inputs, outputs]."""
        return self.transposed and len(self.shape) == 2

    @property
    def input_axis(self) -> int:
        return int(not self.transposed)

    def outputs_first(self, values: Tensor) -> Tensor:
        """A view of a tensor that is shaped like the weight. Applied again, it gives the weight's shape back."""
        return values.T if self.flipped else values


def stored_weight(module: nn.Module) -> Tensor | None:
    """The parameter behind `module.weight`: itself, or its direction under either form of weight norm."""
    own = own_parameters(module)
    if "weight" in own:
        return own["weight"]
    if any(isinstance(hook, WeightNorm) and hook.name == "weight" for hook in pre_hooks(module).values()):
        return own["weight_v"]
    steps: Any = getattr(own_children(module).get("parametrizations"), "weight", ())
    return steps.original1 if len(steps) == 1 and isinstance(steps[0], WeightNormStep) else None


def folded(tensors: Mapping[str, Tensor], layers: Sequence[Layer]) -> dict[str, Tensor]:
    """`tensors`, with the weight that weight norm computes in the place of each layer's direction."""
    result = dict(tensors)
    for layer in layers:
        if layer.magnitude is not None:
            direction, magnitude = whole(tensors[layer.weight]), whole(tensors[layer.magnitude.name])
            result[layer.weight] = direction * (magnitude / torch.norm_except_dim(direction, 2, layer.magnitude.axis))
    return result


def find_layers(model: nn.Module, outside: Sequence[str]) -> tuple[list[Layer], list[str]]:
    """The weights of PyTorch's own layers, each listed once, and the names of layers whose weight is computed."""
    layers: dict[int, Layer] = {}
    computed: list[str] = []
    for name, module in named_modules(model).items():
        if is_within(name, outside):
            continue
        weights: list[Tensor] = []
        if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase):
            weights = [weight for weight in module.parameters(recurse=False) if weight.ndim == 2]
        elif isinstance(module, Conv | nn.Linear):
            if (stored := stored_weight(module)) is None:
                computed.append(name)
            else:
                weights = [stored]
        grouping = (module.groups, module.transposed) if isinstance(module, Conv) else (1, False)
        for weight in weights:
            key = next(key for key, own in module.named_parameters(name) if own is weight)
            layers.setdefault(id(weight), Layer(key, tuple(weight.shape), *grouping, _magnitude(module, name, key)))
    return list(layers.values()), computed


def _magnitude(module: nn.Module, prefix: str, weight: str) -> Magnitude | None:
    name = re.sub("original1$", "original0", re.sub("_v$", "_g", weight))
    if name == weight or (values := dict(module.named_parameters(prefix)).get(name)) is None:
        return None
    return Magnitude(name, next((axis for axis, size in enumerate(values.shape) if size > 1), -1))


def pair_sums(values: Sequence[Tensor], *, signed: bool = False) -> FilterSums:
    """`filter_l1` for tensors shaped like the weights of Linear, Conv1d, Conv2d or Conv3d.

    Of sharded tensors, each rank sums its own rows, and only the sums are exchanged.
    """
    if any(map(is_sharded, values)):
        own = pair_sums([local(value) for value in values], signed=signed)
        flat = torch.cat([all_rows(value, sums).flatten() for value, sums in zip(values, own)])
        return FilterSums(flat, [value.shape for value in values])
    return filter_l1([value if value.ndim == 4 else _as_rank_4(value) for value in values], signed=signed)


def _as_rank_4(value: Tensor) -> Tensor:
    return value.flatten(2, -2) if value.ndim > 4 else value.view(*value.shape, *[1] * (4 - value.ndim))


class SumsByLayer(Mapping[str, Tensor]):
    """[K, C] sums by layer name. Views are made on demand: making them all takes longer than the kernel."""

    def __init__(self, layers: Sequence[Layer], sums: Sequence[Tensor]) -> None:
        self._layers, self._sums = layers, sums

    @cached_property
    def _index(self) -> dict[str, int]:
        return {layer.name: index for index, layer in enumerate(self._layers)}

    def __getitem__(self, name: str) -> Tensor:
        return self._sums[self._index[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)


def check_finite(layers: Sequence[Layer], parts: Sequence[Tensor], what: str) -> None:
    for layer, part in zip(layers, parts):
        if not part.isfinite().all():
            raise ValueError(f"Layer {layer.name!r} has NaN or infinite {what}. Nothing was pruned.")
