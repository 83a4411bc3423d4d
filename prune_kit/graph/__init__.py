"""Finds the channels that must be removed together, from an eager trace of the model."""

from prune_kit.graph import layer_rules, pointwise_rules, shape_rules  # noqa: F401 (importing registers the rules)
from prune_kit.graph.call import Call, register_rule

__all__ = ["Call", "register_rule"]
