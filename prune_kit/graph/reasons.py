"""Why channels stay whole, and what would free them. Most phrases follow the name of an op and its module."""

from __future__ import annotations

OUTPUT = "they are an output of the model"
UNREAD = "no traced layer reads them, so code that was not traced may"
ALL_TOGETHER = "they can only be removed all together"
DEPENDS = "the model depends on this width"
COMPUTED = "its weight is computed (spectral norm, standardisation, a parametrization or an earlier pruning mask)"
NEVER_RUNS = "the example input never runs it"
NO_FIELD = "no field of the config describes this width alone"

NO_RULE = "uses them in a way that no rule covers"
RULE_FAILS = "is called in a way that its rule fails on"
COMPUTES_WEIGHT = "computes its weight (spectral norm, standardisation, a parametrization or an earlier pruning mask)"
STATISTICS = "takes statistics across them, which would change"
MIXES = "mixes them"
REDUCES = "reduces across them"
SINGULAR = "has no finite value or gradient for a channel of zeros"
MERGES = "merges them with other axes"
FIXED_PARTS = "splits them into parts of a fixed size"
SLICES = "takes them by position"
FIXED_SPLIT = "splits them at fixed positions"
FIXED_WIDTH = "ties them to a tensor of fixed width"
SCALES_BY_WIDTH = "scales by their number"
FILLS_EMBEDDING = "needs its heads to fill the embedding"
SHARES = "shares these key-value heads among query heads, which go instead"
STORES = "stores them in an attribute, for code that was not traced"
MAY_READ = "never ran on the example, and may read them"

_IN_ATTRIBUTE = "hold the size in an integer attribute of the module, which then follows the width"
_PLAIN_WEIGHT = "prune before the weight is wrapped, or make it a plain parameter first"
_RUN_IT = "give an example that runs the layer, or delete the layer"
_INEXACT = "none that is exact, since the other channels would change; try dimensions='all' or granularity='weight'"
REMEDIES = {
    "fake_quant": "prune first, then prepare for quantisation-aware training",
    "`ignore`": "take them out of `ignore`",
    "`max_sparsity`": "raise its limit to a half",
    "no multiple of 4": "pad the layer's inputs to a multiple of 4, or use granularity='weight'",
    "transposed convolutions": "use granularity='weight'",
    "could not be traced": "let the example run in training mode too, for instance by passing its targets",
    "portable=True": "add 'blocks' to `dimensions`, or leave out portable=True and open the folder with prune_kit",
    DEPENDS: "give a reshape -1 or an integer attribute of the module as this size, and store any factor as a constant",
    OUTPUT: "return only what is needed, if this result is not",
    UNREAD: "give an example that reaches the layers that read them",
    ALL_TOGETHER: "build the layers with more groups, or with group edges that line up",
    COMPUTED: _PLAIN_WEIGHT,
    COMPUTES_WEIGHT: _PLAIN_WEIGHT,
    NEVER_RUNS: _RUN_IT,
    MAY_READ: _RUN_IT,
    "no rule covers": "describe the op with prune_kit.register_rule",
    RULE_FAILS: "give the op plain Python numbers, or mend its rule with prune_kit.register_rule",
    SINGULAR: "add an epsilon first",
    MERGES: "reshape one axis at a time",
    FIXED_PARTS: "give the reshape -1 for the axis that may shrink",
    SLICES: _IN_ATTRIBUTE,
    FIXED_SPLIT: f"use chunk, or {_IN_ATTRIBUTE}",
    FIXED_WIDTH: "make that tensor a parameter or a buffer, unless it is an input",
    FILLS_EMBEDDING: "use nn.MultiheadAttention itself, or scaled_dot_product_attention",
    SHARES: "none is needed, unless a single query head for each is still too much; then try dimensions='all'",
    STORES: "don't keep the tensor on the module",
    **dict.fromkeys((STATISTICS, MIXES, REDUCES, SCALES_BY_WIDTH), _INEXACT),
}


def remedy_for(reason: str) -> str:
    found = (remedy for phrase, remedy in REMEDIES.items() if phrase in reason)
    return next(found, "rewrite that call, or try dimensions='all' or granularity='weight'")
