"""Torch-Pruning, set up as its README shows."""

import copy
import math

import torch
import torch_pruning
from timm.models.vision_transformer import Attention, VisionTransformer
from torch import Tensor, nn

from prune_kit.graph.tracer import count_macs


def peer_pruner(model: nn.Module, image: Tensor, ratio: float, **options: object) -> torch_pruning.pruner.BasePruner:
    """L1 over each group. By default one ratio serves all layers, which is its most accurate setting here."""
    whole = [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
    if isinstance(model, VisionTransformer):
        # Heads and MLPs. At equal MACs, the MLPs alone and the embedding as well both move the outputs further.
        whole.append(model.patch_embed.proj)
        heads = {block.attn.qkv: block.attn.num_heads for block in model.blocks}
        options |= {"num_heads": heads, "prune_num_heads": True, "prune_head_dims": False, "head_pruning_ratio": ratio}
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=1)
    return torch_pruning.pruner.BasePruner(
        model.eval(), image, importance, pruning_ratio=ratio, ignored_layers=whole, **options
    )


def peer_pruned(model: nn.Module, image: Tensor, ratio: float, round_to: int | None = None) -> nn.Module:
    pruned = copy.deepcopy(model)
    (pruner := peer_pruner(pruned, image, ratio, round_to=round_to)).step()
    for module in pruned.modules():
        if isinstance(module, Attention):  # it leaves these to the caller
            module.num_heads, module.attn_dim = pruner.num_heads[module.qkv], module.proj.in_features
    return pruned.to(memory_format=torch.channels_last)


def peer_at_macs(model: nn.Module, image: Tensor, fewer_macs: float, round_to: int | None = None) -> nn.Module:
    """It takes no budget, so this is the nearest of a few tries."""
    dense, share, tries = count_macs(model, image), fewer_macs**-0.5, []
    for _ in range(3):
        pruned = peer_pruned(model, image, 1 - share, round_to)
        tries.append((pruned, dense / count_macs(pruned, image)))
        share = min(share * math.sqrt(tries[-1][1] / fewer_macs), 0.99)
    return min(tries, key=lambda attempt: abs(math.log(attempt[1] / fewer_macs)))[0]


def reinitialised(model: nn.Module) -> nn.Module:
    """With the weights that torchvision would give a network of these widths."""
    stem, *convs = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    for conv in convs:
        nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    for layer in (stem, *(layer for layer in model.modules() if isinstance(layer, nn.Linear))):
        layer.reset_parameters()
    return model
