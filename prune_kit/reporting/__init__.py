"""Show what pruning did: a before/after table, figures and an HTML page."""

from prune_kit.reporting.sources import report

__all__ = ["report"]
