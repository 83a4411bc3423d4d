"""The engine behind `Pruner`, `prune` and the callback: plain PyTorch, with no Lightning in it."""

from prune_kit.engine.core import Engine

__all__ = ["Engine"]
