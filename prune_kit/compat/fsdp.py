"""Models sharded by FSDP2, whose weights are DTensors. Every rank must make the same calls here.

Both are recognised by their methods, since some builds of PyTorch have no torch.distributed to import.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_rows(tensor: Any, values: Tensor) -> Tensor:
    """A view of this rank's part of `values`, which broadcast to the whole of `tensor`."""
    if not is_sharded(tensor) or len(values) == 1:
        return values
    mesh, axis = tensor.device_mesh, [placement.is_shard() for placement in tensor.placements].index(True)
    each = -(-len(values) // mesh.size(axis))
    return values[mesh.get_local_rank(axis) * each :][:each]


def all_rows(tensor: Any, own: Tensor) -> Tensor:
    """Put together the ranks' [rows, C] results for their parts of `tensor`."""
    if not is_sharded(tensor):
        return own
    from torch.distributed.tensor import DTensor

    shape = tensor.shape[:2]
    return whole(DTensor.from_local(own, tensor.device_mesh, tensor.placements, shape=shape, stride=(shape[1], 1)))


def gather_into(memo: dict[int, Any], model: nn.Module) -> None:
    """Fill a memo so that `copy.deepcopy` gives an ordinary model with whole weights. FSDP itself refuses a copy."""
    wrapped = [module for module in sharded_modules(model) if id(module) not in memo]
    for module in wrapped:
        module.reshard()
    for name, parameter in model.named_parameters():
        if is_sharded(parameter):
            _check_placement(name, parameter, bool(sharded_modules(model)))
            memo[id(parameter)] = nn.Parameter(whole(parameter.detach()).clone(), parameter.requires_grad)
    if not wrapped:
        return
    hook_tables = []
    for module in model.modules():
        for name, value in vars(module).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                memo[id(value)] = OrderedDict()
                hook_tables.append(value)
            elif name == "_device_mesh" and value is not None:
                memo[id(value)] = None
    for module in wrapped:
        memo[id(module)] = object.__new__(type(module).__bases__[-1])
    for module in wrapped:
        state = {name: value for name, value in module.__getstate__().items() if "composable_api_state" not in name}
        memo[id(module)].__setstate__(copy.deepcopy(state, memo))
    for module in filter(lambda module: id(module) not in memo, model.modules()):
        copy.deepcopy(module, memo)
    for hooks in hook_tables:
        memo[id(hooks)].update(copy.deepcopy({key: hook for key, hook in hooks.items() if not _is_fsdps(hook)}, memo))
    for module in model.modules():
        for flag in ("_is_fsdp_managed_module", "_fsdp_use_orig_params"):
            vars(memo[id(module)]).pop(flag, None)


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def _check_placement(name: str, parameter: Any, under_fsdp: bool) -> None:
    split = [placement for placement in parameter.placements if not placement.is_replicate()]
    if not (under_fsdp and len(split) == 1 and split[0].is_shard(0)):
        raise ValueError(
            f"{name} is placed as {parameter.placements}. prune_kit supports fully_shard's own split along the first "
            "axis, and not tensor parallelism."
        )
