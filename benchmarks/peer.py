"""Torch-Pruning, set up as its README shows."""

import copy
import math

import torch
import torch_pruning
from torch import Tensor, nn

from prune_kit.graph.tracer import count_macs


def peer_pruner(model: nn.Module, image: Tensor, ratio: float, **options: object) -> torch_pruning.pruner.BasePruner:
    """L1 over each group. By default one ratio serves all layers, which is its most accurate setting here."""
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=1)
    return torch_pruning.pruner.BasePruner(
        model.eval(), image, importance, pruning_ratio=ratio, ignored_layers=head, **options
    )


def peer_pruned(model: nn.Module, image: Tensor, ratio: float, round_to: int | None = None) -> nn.Module:
    pruned = copy.deepcopy(model)
    peer_pruner(pruned, image, ratio, round_to=round_to).step()
    return pruned.to(memory_format=torch.channels_last)


def peer_at_macs(model: nn.Module, image: Tensor, fewer_macs: float, round_to: int | None = None) -> nn.Module:
    """It takes no budget, so this is the nearest of a few tries."""
    dense, share, tries = count_macs(model, image), fewer_macs**-0.5, []
    for _ in range(3):
        pruned = peer_pruned(model, image, 1 - share, round_to)
        tries.append((pruned, dense / count_macs(pruned, image)))
        share = min(share * math.sqrt(tries[-1][1] / fewer_macs), 0.99)
    return min(tries, key=lambda attempt: abs(math.log(attempt[1] / fewer_macs)))[0]


def peer_vit(model: nn.Module, image: Tensor, ratio: float) -> nn.Module:
    """In place. It can cut a timm ViT's attention only with a rewritten forward, so the MLPs give up all."""
    hidden = [block.mlp.fc1 for block in model.blocks]
    whole = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in hidden]
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=1)
    torch_pruning.pruner.BasePruner(
        model, image, importance, pruning_ratio=ratio, ignored_layers=whole, round_to=8
    ).step()
    return model
