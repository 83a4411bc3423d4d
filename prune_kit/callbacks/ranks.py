"""The strategies that the callback runs under, and keeping their ranks alike."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from prune_kit.callbacks.settings import Settings
from prune_kit.compat.collectives import alone
from prune_kit.compat.fsdp import sharded_modules
from prune_kit.compat.lightning import release_gradients, spawns
from prune_kit.engine import Engine
from prune_kit.engine.state import adopt, decisions_of

PATIENCE = timedelta(days=1)


def check_strategy(trainer: Trainer, settings: Settings) -> None:
    strategy, options = trainer.strategy, settings.needing_whole_weights
    name = type(strategy).__name__
    known = isinstance(strategy, SingleDeviceStrategy | DDPStrategy | ModelParallelStrategy)
    if not known or isinstance(strategy, DeepSpeedStrategy) or strategy.root_device.type == "xla":
        raise ValueError(
            f"PruningCallback does not support {name}. Use one device, DDP, or FSDP2 through ModelParallelStrategy."
        )
    if isinstance(strategy, ModelParallelStrategy) and (used := [key for key, value in options.items() if value]):
        raise ValueError(f"{' and '.join(used)} can't be used with {name}, whose weights are sharded.")
    if settings.reshaping and spawns(trainer):
        raise ValueError(
            f"{settings.reshaping} can't be used with ddp_spawn, ddp_fork or ddp_notebook, which load the trained "
            "weights back into the full-size model. Use strategy='ddp'."
        )


def allows_unused_parameters(trainer: Trainer) -> bool:
    model = trainer.strategy.model
    return isinstance(model, DistributedDataParallel) and (model.find_unused_parameters or model.static_graph)


def alone_unless_sharded(module: nn.Module) -> AbstractContextManager[None]:
    """All ranks work on a sharded model together, since each holds a part of it."""
    return nullcontext() if sharded_modules(module) else alone()


class Ranks:
    """Under DDP the first rank decides, and the others follow. What this opens is closed with `patches`."""

    def __init__(self, trainer: Trainer, patches: ExitStack) -> None:
        self._trainer, self._patches = trainer, patches
        self._replicated = isinstance(trainer.strategy, DDPStrategy) and trainer.world_size > 1

    @cached_property
    def _waiting_room(self) -> Any:
        """A group for waiting in: a refit or a timing may take longer than the run's own timeout allows."""
        group = torch.distributed.new_group(timeout=PATIENCE)
        self._patches.callback(self._close, group)
        self._meet(group)  # NCCL connects at the first call, and would not wait long for that
        return group

    def _close(self, group: Any) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group(group)
        del self._waiting_room

    def _meet(self, group: Any) -> None:
        torch.distributed.all_reduce(token := torch.zeros(1, device=self._trainer.strategy.root_device), group=group)
        token.item()

    def on_first(self, work: Callable[[], Any]) -> Any:
        """Run `work` on the first rank, cut off from the others, and give them its result or its error."""
        if not self._replicated:
            return work()
        group, result, failure = self._waiting_room, None, None
        if self._trainer.is_global_zero:
            try:
                with alone():
                    result = work()
            except Exception as error:
                failure = error
        self._meet(group)
        result, message = self._trainer.strategy.broadcast((result, failure and f"{type(failure).__name__}: {failure}"))
        if message:
            raise failure or RuntimeError(f"Pruning failed on rank 0. {message}")
        return result

    def decide_once(self, engine: Engine, decide: Callable[[], None]) -> None:
        """Run `decide` on the first rank, and hand the others its masks and plan."""
        if not self._replicated:
            decide()
            return

        def decisions() -> dict[str, Any]:
            decide()
            return decisions_of(engine)

        decided = self.on_first(decisions)
        if not self._trainer.is_global_zero:
            adopt(engine, decided)

    @torch.no_grad()
    def share_weights(self, network: nn.Module) -> None:
        tensors: list[Tensor] = [*network.parameters(), *network.buffers()]
        for tensor in tensors if self._replicated else ():
            torch.distributed.broadcast(shared := tensor.detach().contiguous(), 0)
            tensor.copy_(shared)

    def rewrap(self) -> None:
        """DDP's buckets have the sizes that the parameters had when it wrapped them."""
        strategy = self._trainer.strategy
        if isinstance(strategy, DDPStrategy) and isinstance(strategy.model, DistributedDataParallel):
            release_gradients(strategy.model)
            strategy.model = strategy.model.module
            # Lightning wraps on a stream of its own, where DDP's first broadcast would race with the steps around it.
            device = torch.get_device_module(strategy.root_device)
            device.synchronize()
            strategy.configure_ddp()
            device.synchronize()
