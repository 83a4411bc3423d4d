"""Key-value heads that several query heads share, as in multi-query and grouped attention.

The query heads form a grid: one row for each key-value head, and one column for each copy of it. Either rows or
columns can go, and both leave all groups of query heads the same size.
"""

from __future__ import annotations

import numpy as np
from torch import Tensor

from prune_kit.graph.call import Call
from prune_kit.graph.channels import Ids, Sharing


def may_copy_heads(call: Call, source: Tensor, axis: int) -> bool:
    """Whether copies of `source` along this axis of the output could be those of key-value heads."""
    return 0 < axis < call.output.ndim - 1 and call.output.ndim > 3 and not call.is_constant(source)


def share(call: Call, keys: Ids | None, copies: Ids, grid: Ids | None = None, *, stated: bool = False) -> None:
    """Record that each of `keys` is used once for each of `copies`. `keys` is None for a single key-value head."""
    call.ledger.sharings.append(Sharing(keys, copies, grid, call.module, call.place, stated))


def copied(call: Call, keys: Ids | None, count: int, size: int, *, interleaved: bool) -> Ids:
    """Ids for an axis that holds `size` positions `count` times each. `keys` are those positions' own ids, if any."""
    copies = call.ledger.new(count)
    call.declare_size(count, copies)
    if size == 1:
        share(call, None, copies)
        return copies
    grid = call.ledger.new(size * count).reshape(size, count)
    share(call, call.fixed(size) if keys is None else keys, copies, grid)
    return np.ravel(grid, "C" if interleaved else "F")
