"""Copies that we can trace, mask and cut while the user's model stays as it is."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.utils._pytree import tree_leaves

from prune_kit.sharding import gather_into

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
    duplicate = _uncompiled(copy.deepcopy(model, memo))
    for module in duplicate.modules():
        for name, child in module._modules.items():
            module._modules[name] = _uncompiled(child)
        for name, value in list(vars(module).items()):
            if not hasattr(value, "_torchdynamo_orig_callable"):
                continue
            if hasattr(type(module), name):
                delattr(module, name)
            else:
                setattr(module, name, copy.deepcopy(torch._dynamo.eval_frame.innermost_fn(value), memo))
        if vars(module).get("_compiler_ctx"):  # Lightning's note that the methods above are compiled
            vars(module)["_compiler_ctx"] = None
    return duplicate


def _uncompiled(module: Any) -> Any:
    return module._orig_mod if isinstance(module, OptimizedModule) else module


def scratch_copy(model: Model, substitutes: Mapping[int, Any] | None = None) -> Model:
    """A plain copy in eval mode that records no gradients."""
    duplicate = plain_copy(model, substitutes)
    duplicate.eval()
    for parameter in duplicate.parameters():
        parameter.requires_grad_(False)
    return duplicate


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


@contextmanager
def sandbox(device: torch.device) -> Iterator[None]:
    """Run eagerly and from a fixed seed, and leave the caller's random numbers as they were."""
    accelerators = [] if device.type == "cpu" else [device]
    with (
        torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"),
        torch.compiler.set_stance("force_eager"),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)
        if accelerators:
            state = torch.Generator(device).manual_seed(0).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
