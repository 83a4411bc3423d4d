"""Which of a model's integer attributes follow which widths."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import nn

from prune_kit.graph.channels import FIXED, Channels, Ids
from prune_kit.graph.numbers import Source

COUNTS_HEADS = re.compile(r"heads?$|^n_?h$", re.IGNORECASE)
COUNTS_COPIES = re.compile(r"groups$|group_size$|(^|_)rep(s|eats?)?$|_per_(kv|key|group)", re.IGNORECASE)


@dataclass(frozen=True)
class Attribute:
    """An integer attribute that shrinks in proportion to an axis. `units` has each position's unit, or FIXED."""

    source: Source
    units: Ids

    def value(self, keep: np.ndarray) -> int:
        """The value after a cut. `keep` is True for each unit that stays, and has one more entry for FIXED."""
        return self.source.value * int(keep[self.units].sum()) // len(self.units)


def read_only_elsewhere(module: nn.Module, attribute: str) -> bool:
    """Whether a method other than `forward` reads the attribute, as a second forward for export does."""
    readers = {
        name
        for kind in type(module).__mro__
        for name, method in vars(kind).items()
        if inspect.isfunction(method) and attribute in inspect.unwrap(method).__code__.co_names
    }
    return "forward" not in readers and bool(readers - {"__init__", "__repr__", "extra_repr"})


def following_attributes(channels: Channels, unit_of: Ids, is_head: np.ndarray) -> list[Attribute]:
    """The attributes that must change with a cut. The trial shrink checks the result.

    `unit_of` and `is_head` are indexed by channel id.
    """
    found = {source: unit_of[ids] for source, ids in channels.sizes.items()}
    settled = channels.fixed_sizes

    # Some attributes reach no op: only other methods read them, or a cache such as that of einops passes an equal
    # number. Match those by their name and value.
    heads = {(module, len(ids)): ids for module, ids in channels.factors if is_head[ids].all()}
    parts = {(module, len(ids)): ids for module, ids in channels.chunks}
    # A model may call `enable_gqa` on the example, and copy its key-value heads itself when it gets a mask.
    copies = {(module, len(ids)): ids for module, ids in channels.copies}
    for source in sorted(channels.sources - settled, key=str):
        like = heads if COUNTS_HEADS.search(source.attribute) else parts if source in channels.unread_sources else {}
        like = copies if COUNTS_COPIES.search(source.attribute) else like
        if (ids := like.get((source.module, source.value))) is not None:
            found.setdefault(source, unit_of[ids])
    for sources, ids in channels.multiples:
        units = unit_of[ids]
        if not any((found[source] != FIXED).any() for source in sources if source in found):
            unknown = [source for source in dict.fromkeys(sources) if source not in found and source not in settled]
            if len(candidates := list(_whole_for_any_cut(unknown, units))) == 1:
                found[candidates[0]] = units
    found = {source: unit_of[ids] for source, ids in channels.stated.items() if source not in settled} | found
    return [Attribute(source, units) for source, units in found.items() if (units != FIXED).any()]


def _whole_for_any_cut(sources: list[Source], units: Ids) -> Iterator[Source]:
    counts = np.unique(units[units != FIXED], return_counts=True)[1]
    for source in sources:
        if (source.value * counts % len(units) == 0).all() and (len(sources) == 1 or source.value == len(counts)):
            yield source
