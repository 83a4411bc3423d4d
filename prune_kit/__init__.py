"""Prune PyTorch models to a budget and get a smaller model that really is faster."""

from prune_kit.graph import register_rule
from prune_kit.one_shot import prune
from prune_kit.ops import filter_l1
from prune_kit.pruner import Pruner
from prune_kit.reporting import report
from prune_kit.reporting.deployment import export
from prune_kit.runtimes.runtime import Runtime
from prune_kit.storage.models import load, save
from prune_kit.storage.pretrained.loading import from_pretrained
from prune_kit.tradeoff.search import search

__all__ = [
    "Pruner",
    "Runtime",
    "export",
    "filter_l1",
    "from_pretrained",
    "load",
    "prune",
    "register_rule",
    "report",
    "save",
    "search",
]
