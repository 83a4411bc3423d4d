"""The strategies that the callback runs under, and keeping their ranks alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from prune_kit.compat.lightning import release_gradients, spawns
from prune_kit.engine import Engine


def check_strategy(trainer: Trainer, options: dict[str, Any]) -> None:
    """`options` holds those of the callback's options that not every strategy can serve."""
    strategy = trainer.strategy
    name = type(strategy).__name__
    known = isinstance(strategy, SingleDeviceStrategy | DDPStrategy | ModelParallelStrategy)
    if not known or isinstance(strategy, DeepSpeedStrategy) or strategy.root_device.type == "xla":
        raise ValueError(
            f"PruningCallback does not support {name}. Use one device, DDP, or FSDP2 through ModelParallelStrategy."
        )
    if isinstance(strategy, ModelParallelStrategy) and (used := [key for key, value in options.items() if value]):
        raise ValueError(f"{' and '.join(used)} can't be used with {name}, whose weights are sharded.")
    if options["shrink_at_target"] and spawns(trainer):
        raise ValueError(
            "shrink_at_target can't be used with ddp_spawn, ddp_fork or ddp_notebook, which load the trained weights "
            "back into the full-size model. Use strategy='ddp'."
        )


def is_replicated(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, DDPStrategy) and trainer.world_size > 1


def decide_once(trainer: Trainer, engine: Engine, decide: Callable[[], None]) -> None:
    """Run `decide` on the first rank, and hand the others its masks and plan, or its error."""
    if not is_replicated(trainer):
        decide()
    elif trainer.is_global_zero:
        try:
            decide()
        except Exception as error:
            trainer.strategy.broadcast(f"{type(error).__name__}: {error}")
            raise
        trainer.strategy.broadcast(engine.decisions())
    else:
        decisions: Any = trainer.strategy.broadcast(None)
        if isinstance(decisions, str):
            raise RuntimeError(f"Pruning failed on rank 0. {decisions}")
        engine.adopt(decisions)


@torch.no_grad()
def share_weights(trainer: Trainer, network: nn.Module) -> None:
    if is_replicated(trainer):
        tensors: list[Tensor] = [*network.parameters(), *network.buffers()]
        for tensor in tensors:
            torch.distributed.broadcast(shared := tensor.detach().contiguous(), 0)
            tensor.copy_(shared)


def rewrap(trainer: Trainer) -> None:
    """DDP's buckets have the sizes that the parameters had when it wrapped them."""
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and isinstance(strategy.model, DistributedDataParallel):
        release_gradients(strategy.model)
        strategy.model = strategy.model.module
        # Lightning wraps on a stream of its own, where DDP's first broadcast would race with the steps around it.
        device = torch.get_device_module(strategy.root_device)
        device.synchronize()
        strategy.configure_ddp()
        device.synchronize()
