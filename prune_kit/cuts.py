"""Removing channels from tensors, and making modules agree with their smaller tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from prune_kit.graph.groups import Graph
from prune_kit.naming import named_modules, named_tensors, tensor_slots

# A cut module remembers its full shapes in a plain dict, so that `load` can tell a pruned model from another one.
DENSE_SHAPES = "_unpruned_shapes"


@dataclass(frozen=True)
class Cuts:
    """`kept[tensor][axis]` lists the positions that stay. `groups[module]` is a conv's new number of groups."""

    kept: dict[str, dict[int, Tensor]]
    groups: dict[str, int]

    @classmethod
    def of(cls, graph: Graph, keep: np.ndarray, model: nn.Module) -> Cuts:
        """The cuts that leave the units in `keep`, under every name that a tensor has in `model`."""
        keep = np.append(keep, True)  # FIXED is -1
        tensors = named_tensors(model)
        by_tensor: dict[int, dict[int, Tensor]] = {}
        for axis in graph.axes:
            if not (stays := keep[axis.units]).all():
                by_tensor.setdefault(id(tensors[axis.tensor]), {})[axis.axis] = torch.from_numpy(stays.nonzero()[0])
        groups = {
            id(tensors[name]): use.groups * len(by_tensor[id(tensors[name])][0]) // graph.shapes[name][0]
            for name, use in graph.weights.items()
            if use.drops_whole_groups and id(tensors[name]) in by_tensor
        }
        return cls(
            {name: by_tensor[id(tensor)] for name, tensor in tensors.items() if id(tensor) in by_tensor},
            {
                name: groups[id(module._parameters["weight"])]
                for name, module in named_modules(model).items()
                if isinstance(module, _ConvNd) and id(module._parameters.get("weight")) in groups
            },
        )

    def cut(self, name: str, tensor: Tensor) -> Tensor:
        """Cut the tensor called `name`, or another of its shape, such as its momentum. The layout is kept."""
        result = tensor.detach()
        for axis, positions in self.kept.get(name, {}).items():
            if result.shape[axis] > 1:  # a factored second moment has already summed some axes away
                result = result.index_select(axis, positions.to(result.device))
        return laid_out_like(tensor, result)

    def apply(self, model: nn.Module) -> None:
        tensors = named_tensors(model)
        resize(model, {name: self.cut(name, tensors[name]) for name in self.kept}, self.groups)

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self.kept, "groups": self.groups}


def laid_out_like(original: Tensor, values: Tensor) -> Tensor:
    """`values` in the memory format of `original`. Strides, unlike `is_contiguous`, tell 1×1 weights apart too."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(original.ndim)
    if layout is None or not original.stride(1) == 1 < original.stride(2):
        return values.contiguous()
    return torch.empty_like(values, memory_format=layout).copy_(values)


def resize(model: nn.Module, replacements: Mapping[str, Tensor], groups: Mapping[str, int]) -> None:
    """Swap the contents of the named tensors. They stay the same objects, so ties and frozen flags hold."""
    slots = tensor_slots(model)
    before = {name: tuple(getattr(*slots[name]).shape) for name in replacements}
    for name, values in replacements.items():
        module, attribute = slots[name]
        tensor = getattr(module, attribute)
        tensor.grad, tensor.data = None, values
        if before[name] != tuple(values.shape):
            vars(module).setdefault(DENSE_SHAPES, {}).setdefault(attribute, before[name])
    modules = named_modules(model)
    for name, count in groups.items():
        vars(modules[name])["groups"] = count
    for name in replacements:
        _update_sizes(*slots[name], before[name])
        _invalidate_guards(slots[name][0])


def _invalidate_guards(module: nn.Module) -> None:
    """Compiled code of torch 2.11 checks a module's shapes again only if the dicts that hold them were written to."""
    for name in ("_parameters", "_buffers"):
        held = vars(module)[name]
        entries = dict(held)
        held.clear()
        held.update(entries)


def _update_sizes(module: nn.Module, attribute: str, before: tuple[int, ...]) -> None:
    shape = getattr(module, attribute).shape
    if isinstance(module, _ConvNd) and attribute == "weight":
        sizes = (shape[0], shape[1] * module.groups)
        module.out_channels, module.in_channels = sizes[::-1] if module.transposed else sizes
    elif isinstance(module, nn.Linear) and attribute == "weight":
        module.out_features, module.in_features = shape
    elif len(shape) == 1:
        for size in ("num_features", "num_parameters"):
            if vars(module).get(size) == before[0]:
                setattr(module, size, shape[0])


def dense_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """The shape that each tensor had before any pruning."""
    return {
        name: tuple(vars(module).get(DENSE_SHAPES, {}).get(attribute, getattr(module, attribute).shape))
        for name, (module, attribute) in tensor_slots(model).items()
    }
