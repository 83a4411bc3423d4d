"""Finds the channels that must be removed together, from an eager trace of the model."""

from prune_kit.graph import (  # noqa: F401 (importing registers the rules)
    index_rules,
    layer_rules,
    pointwise_rules,
    product_rules,
    recurrent_rules,
    shape_rules,
)
from prune_kit.graph.call import Call, register_rule

__all__ = ["Call", "register_rule"]
