"""Giving a model's tensors other shapes, and making its modules agree with them."""

from __future__ import annotations

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from prune_kit.compat.pytorch import Conv, forgo_fused_encoder, invalidate_guards, pre_hooks
from prune_kit.graph.layer_rules import drops_whole_groups
from prune_kit.model.attention import NarrowAttention
from prune_kit.model.layers import stored_weight
from prune_kit.model.naming import named_modules, named_tensors, tensor_slots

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
    for name in replacements:
        # A parametrization keeps its tensors two modules below the layer.
        owner, wrapped, _ = name.partition("parametrizations.weight.")
        layer_name, tensor = owner[:-1] if wrapped else name.rpartition(".")[0], getattr(*slots[name])
        if tensor.ndim > 1 and tensor is stored_weight(modules[layer_name]):
            _update_layer(modules[layer_name], before[name], replacements[name].shape, groups.get(layer_name))
        elif tensor.ndim == 1:
            _update_norm(slots[name][0], before[name][0], len(tensor))
        invalidate_guards(slots[name][0])
    changed = {slots[name][0] for name in replacements}
    for module in modules.values():
        if module in changed or (isinstance(module, nn.MultiheadAttention) and module.out_proj in changed):
            _update_module(module)
    for module in modules.values():
        if isinstance(module, nn.TransformerEncoderLayer) and isinstance(module.self_attn, NarrowAttention):
            forgo_fused_encoder(module)


def _update_layer(module: nn.Module, before: tuple[int, ...], after: torch.Size, groups: int | None) -> None:
    """Linear layers, embeddings, and convs of any family, such as torchvision's deformable one."""
    own = vars(module)
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = after
    elif isinstance(module, nn.Embedding):
        module.num_embeddings, module.embedding_dim = after
    elif isinstance(module, Conv) or (own.get("out_channels") == before[0] and isinstance(own.get("groups"), int)):
        transposed = own.get("transposed", False)
        is_new = own["in_channels" if transposed else "out_channels"] == before[0]  # a module may have two names
        if groups is None and is_new and drops_whole_groups(before, own["groups"]):
            groups = own["groups"] * after[0] // before[0]
        own["groups"] = groups or own["groups"]
        sizes = (after[0], after[1] * own["groups"])
        own["out_channels"], own["in_channels"] = sizes[::-1] if transposed else sizes


def _update_norm(module: nn.Module, before: int, after: int) -> None:
    if isinstance(module, nn.GroupNorm):
        module.num_groups = module.num_groups * after // module.num_channels
    for size in ("num_features", "num_parameters", "num_channels"):
        if vars(module).get(size) == before:
            setattr(module, size, after)


def _update_module(module: nn.Module) -> None:
    """What depends on several of a module's tensors."""
    own = vars(module)
    for hook in pre_hooks(module).values():
        if isinstance(hook, WeightNorm):
            with torch.no_grad():
                hook(module, ())
    if isinstance(module, nn.MultiheadAttention):
        fused = module.in_proj_weight
        query, key, value = [fused] * 3 if fused is not None else [getattr(module, f"{x}_proj_weight") for x in "qkv"]
        width = len(query) // (1 if fused is None else 3)
        module.embed_dim, module.kdim, module.vdim = query.shape[1], key.shape[1], value.shape[1]
        module.num_heads = width // module.head_dim
        if type(module) is nn.MultiheadAttention:
            module.__class__ = NarrowAttention
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        tail = "_l0" if isinstance(module, nn.RNNBase) else ""
        module.input_size = getattr(module, f"weight_ih{tail}").shape[1]
        module.hidden_size = getattr(module, f"weight_hh{tail}").shape[1]
        if own.get("proj_size"):
            own["proj_size"], own["hidden_size"] = module.get_parameter("weight_hr_l0").shape
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def dense_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """The shape that each tensor had before any pruning."""
    return {
        name: tuple(vars(module).get(DENSE_SHAPES, {}).get(attribute, getattr(module, attribute).shape))
        for name, (module, attribute) in tensor_slots(model).items()
    }


def cut_buffers(model: nn.Module, saved: Container[str]) -> dict[str, Tensor]:
    """Buffers that a state_dict with the keys `saved` leaves out. They are cut too, so they can't be rebuilt."""
    dense, tensors = dense_shapes(model), named_tensors(model)
    return {name: tensor for name, tensor in tensors.items() if name not in saved and tensor.shape != dense[name]}
