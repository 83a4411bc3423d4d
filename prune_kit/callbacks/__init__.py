"""Pruning inside a Lightning run."""

from prune_kit.callbacks.pruning import PruningCallback

__all__ = ["PruningCallback"]
