"""Giving a model's tensors other shapes, and making its modules agree with them."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from prune_kit.compat.pytorch import Conv, invalidate_guards
from prune_kit.model.naming import named_modules, tensor_slots

# A cut module remembers its full shapes in a plain dict, so that `load` can tell a pruned model from another one.
DENSE_SHAPES = "_unpruned_shapes"


def laid_out_like(original: Tensor, values: Tensor) -> Tensor:
    """`values` in the memory format of `original`. Strides, unlike `is_contiguous`, tell 1×1 weights apart too."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(original.ndim)
    if layout is None or not original.stride(1) == 1 < original.stride(2):
        return values.contiguous()
    return torch.empty_like(values, memory_format=layout).copy_(values)


def replace_tensors(model: nn.Module, replacements: Mapping[str, Tensor], groups: Mapping[str, int]) -> None:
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
        invalidate_guards(slots[name][0])


def _update_sizes(module: nn.Module, attribute: str, before: tuple[int, ...]) -> None:
    shape = getattr(module, attribute).shape
    if isinstance(module, Conv) and attribute == "weight":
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
