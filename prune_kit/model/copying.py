"""Copies that we can trace, mask and cut while the user's model stays as it is."""

from __future__ import annotations

import copy
import gc
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import BuiltinMethodType, MethodWrapperType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from prune_kit.compat.fsdp import gather_into
from prune_kit.compat.pytorch import own_children, tree_map_only, uncompiled_function, uncompiled_module
from prune_kit.model.closures import Closures
from prune_kit.model.contents import Contents
from prune_kit.model.nested import instances_in

Model = TypeVar("Model", bound=nn.Module)
LARGE_MODEL_BYTES = 2**27
_POINTERS = (weakref.ref, BuiltinMethodType, MethodWrapperType)


def plain_copy(model: Model, substitutes: Mapping[int, Any] | None = None) -> Model:
    """A deep copy with no gradients and nothing compiled in it: a compiled wrapper would call the original.

    Its hooks serve the copy. Data sets, files and locks are shared with the original. A sharded model is gathered.
    `substitutes` gives, by id, what stands in the copy for some of the model's parts.
    """
    if sum(weight.nbytes for weight in model.parameters() if weight.is_cpu) > LARGE_MODEL_BYTES:
        gc.collect()  # a traced or resized copy refers to itself, so earlier ones may still be waiting to be freed
    memo = dict(substitutes or {})
    contents = Contents(model, memo)
    memo |= {id(value): value for value in contents.shared}
    memo |= {key: type(value)() for key, value in contents.empty.items()}  # far faster than deepcopy
    memo |= {id(value): value.detach().clone() for value in contents.activations}  # deepcopy refuses these
    closures = Closures(contents.functions, contents.mutable, memo)
    gather_into(memo, model)
    with torch.no_grad():  # a scripted module clones its weights, and the clones must be leaves
        duplicate = uncompiled_module(copy.deepcopy(model, memo))
    for module in duplicate.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            _uncompile(module, memo)
            # deepcopy leaves these pointing at the original too.
            pointers = {name: value for name, value in vars(module).items() if type(value) in _POINTERS}
            vars(module).update({name: closures.rebound(value) for name, value in pointers.items()})
    closures.fill()
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule) and id(module) in memo:
            for original, clone in zip(module.parameters(), memo[id(module)].parameters()):
                clone.requires_grad_(original.requires_grad)
    return duplicate


def _uncompile(module: nn.Module, memo: dict[int, Any]) -> None:
    for name, child in own_children(module).items():
        own_children(module)[name] = uncompiled_module(child)
    for name, value in list(vars(module).items()):
        if (original := uncompiled_function(value)) is None:
            continue
        if hasattr(type(module), name) and not isinstance(original, partial):  # a wrapped forward must stay
            delattr(module, name)
        else:
            setattr(module, name, copy.deepcopy(original, memo))
    # Lightning's flag for a compiled module.
    if vars(module).get("_compiler_ctx"):
        vars(module)["_compiler_ctx"] = None


def scratch_copy(model: Model, substitutes: Mapping[int, Any] | None = None) -> Model:
    """A plain copy in eval mode that records no gradients."""
    duplicate = plain_copy(model, substitutes)
    duplicate.eval()
    for parameter in duplicate.parameters():
        parameter.requires_grad_(False)
    for module in duplicate.modules():  # a pruned model's own method refers back to it, and would keep its memory
        vars(module).pop("save_pretrained", None)
    return duplicate


def light_copy(model: Model) -> Model:
    """A scratch copy whose parameters share their memory with those of `model`, so none may be written to."""
    plain = (one for one in model.parameters() if type(one) is nn.Parameter)
    return scratch_copy(model, {id(one): nn.Parameter(one.detach(), requires_grad=False) for one in plain})


def map_tensors(change: Callable[[Any], Any], batch: Any, kind: Any = Tensor) -> Any:
    """A copy of a batch of any form, such as a dataclass, with each tensor, or each instance of `kind`, changed."""

    def changed(part: Any) -> Any:
        if isinstance(part, kind):
            return change(part)
        if not (memo := {id(tensor): change(tensor) for tensor in instances_in(part, kind)}):
            return part
        return copy.deepcopy(part, memo | {id(value): value for value in Contents(part, memo).shared})

    return tree_map_only(object, changed, batch)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device
