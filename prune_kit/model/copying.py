"""Copies that we can trace, mask and cut while the user's model stays as it is."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from prune_kit.compat.fsdp import gather_into
from prune_kit.compat.pytorch import own_children, tree_leaves, uncompiled_function, uncompiled_module

Model = TypeVar("Model", bound=nn.Module)


def plain_copy(model: Model, substitutes: Mapping[int, Any] | None = None) -> Model:
    """A deep copy with no gradients and nothing compiled in it: a compiled wrapper would call the original.

    A sharded model is gathered. `substitutes` gives, by id, what stands in the copy for some of the model's parts.
    """
    memo = dict(substitutes or {})
    for module in model.modules():
        for value in tree_leaves(vars(module)):
            if isinstance(value, Tensor) and not value.is_leaf:  # deepcopy refuses these
                memo[id(value)] = value.detach().clone()
    gather_into(memo, model)
    duplicate = uncompiled_module(copy.deepcopy(model, memo))
    for module in duplicate.modules():
        for name, child in own_children(module).items():
            own_children(module)[name] = uncompiled_module(child)
        for name, value in list(vars(module).items()):
            if (original := uncompiled_function(value)) is None:
                continue
            if hasattr(type(module), name):
                delattr(module, name)
            else:
                setattr(module, name, copy.deepcopy(original, memo))
        if vars(module).get("_compiler_ctx"):  # Lightning's note that the methods above are compiled
            vars(module)["_compiler_ctx"] = None
    return duplicate


def scratch_copy(model: Model, substitutes: Mapping[int, Any] | None = None) -> Model:
    """A plain copy in eval mode that records no gradients."""
    duplicate = plain_copy(model, substitutes)
    duplicate.eval()
    for parameter in duplicate.parameters():
        parameter.requires_grad_(False)
    return duplicate


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device
