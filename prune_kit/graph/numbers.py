"""A module's plain integers, marked during a trace so that a rule can tell `self.num_heads` from a literal 12."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from prune_kit.compat.configs import CONFIG, counts_in_config, with_counts
from prune_kit.compat.patching import replaced
from prune_kit.compat.pytorch import Conv


class Source(NamedTuple):
    """An attribute that holds `value`, or holds it at `place` in a tuple or list."""

    module: str
    attribute: str
    place: int | None
    value: int


class Number(int):
    """An int that remembers its attribute. If not `direct`, it is a multiple or a sum of the attributes `sources`."""

    sources: tuple[Source, ...]
    direct: bool

    def __new__(cls, value: int, sources: tuple[Source, ...], direct: bool) -> Number:
        number = super().__new__(cls, value)
        number.sources, number.direct = sources, direct
        return number

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        return Number(int(self) * int(other), self.sources + getattr(other, "sources", ()), False)

    __rmul__ = __mul__

    def __add__(self, other: Any) -> Any:
        result = super().__add__(other)
        return Number(result, self.sources + other.sources, False) if isinstance(other, Number) else result

    def __floordiv__(self, other: Any) -> Any:
        result = super().__floordiv__(other)
        return Number(result, self.sources, False) if isinstance(result, int) and self % other == 0 else result

    def __neg__(self) -> Number:
        return Number(-int(self), self.sources, self.direct)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _mark(value: Any, module: str, attribute: str, place: int | None = None) -> Any:
    if type(value) is int and value > 1:
        return Number(value, (Source(module, attribute, place, value),), True)
    if type(value) in (tuple, list) and value and all(type(item) is int for item in value):
        return type(value)(_mark(item, module, attribute, place) for place, item in enumerate(value))
    return value


@contextmanager
def marked_numbers(model: nn.Module) -> Iterator[set[Source]]:
    originals, sources, configs = [], set[Source](), ExitStack()
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        own = vars(module)
        if counts := {key: _mark(value, name, key) for key, value in counts_in_config(module).items() if value > 1}:
            configs.enter_context(replaced(module, **{CONFIG: with_counts(own[CONFIG], counts)}))
            sources.update(number.sources[0] for number in counts.values())
        for attribute, value in own.items():
            if isinstance(module, Conv) and attribute == "groups":  # follows from the weight's slice
                continue
            if (marked := _mark(value, name, attribute)) is not value:
                own[attribute] = marked
                originals.append((own, attribute, marked, value))
                for number in [marked] if isinstance(marked, int) else marked:
                    sources.update(getattr(number, "sources", ()))
    try:
        yield sources
    finally:
        configs.close()
        for own, attribute, marked, value in originals:
            if own.get(attribute) is marked and marked == value:
                own[attribute] = value
