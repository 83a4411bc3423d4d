"""Which positions of a batch of sequences are padding."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in

MASK_NAME = re.compile("mask$|padding|pad$")


def parameter_names(model: nn.Module) -> list[str]:
    """The names that `forward` takes, in order, and "**" if it takes any keyword."""
    with suppress(TypeError, ValueError):  # a scripted forward has no signature
        parameters = inspect.signature(model.forward).parameters.values()
        return ["**" if one.kind is one.VAR_KEYWORD else one.name for one in parameters]
    return []


def _may_be_padding(name: str, mask: Any) -> bool:
    return bool(MASK_NAME.search(name) and isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel())


def real_positions(name: str, mask: Any) -> Tensor | None:
    """True where a [samples, length] mask has a token, or None if it marks no padding at the ends of its rows.

    An `attention_mask` has 1 at a token, and a `key_padding_mask` 0. For other masks, the value at the edge that all
    rows share is taken to mean a token.
    """
    if not _may_be_padding(name, mask):
        return None
    if name.endswith("key_padding_mask"):
        real = mask == 0
    elif name.endswith("attention_mask"):
        real = mask > 0
    else:
        edge = next((mask[0, at] for at in (0, -1) if (mask[:, at] == mask[0, at]).all()), None)
        if edge is None or not marks_padding(name, mask):
            return None
        real = mask == edge
    return real if real.any() else None


def marks_padding(name: str, mask: Any) -> bool:
    """Whether `mask` looks like a padding mask and not like labels: at most two values, and one change per row."""
    if not _may_be_padding(name, mask):
        return False
    return len(mask.unique()) <= 2 and bool((mask[:, 1:] != mask[:, :-1]).sum(1).max() <= 1)


class Padding:
    """The padding masks among a call's inputs."""

    def __init__(self, call: Example, model: nn.Module) -> None:
        named = [*zip(parameter_names(model), call.args), *call.kwargs.items()]
        shapes = [tensor.shape[:2] for tensor in tensors_in((call.args, call.kwargs))]
        self._real: dict[tuple[int, ...], Tensor] = {}
        for name, value in _flattened(named):
            real = real_positions(name, value)
            if real is not None and shapes.count(real.shape) + shapes.count(real.shape[::-1]) > 1:
                # With two masks of one shape, as in a translator, a position is padding only where both say so.
                self._real[real.shape] = real | self._real.get(real.shape, False)

    @property
    def masks(self) -> list[Tensor]:
        """True at the real positions, for each shape that has a mask."""
        return list(self._real.values())

    def mask(self, shape: Sequence[int]) -> Tensor | None:
        """True at the real positions, if the call has a mask of this shape."""
        return self._real.get(tuple(shape))

    def rows(self, positions: Sequence[int], device: torch.device) -> Tensor | None:
        """Which rows to keep of a tensor with these leading axes, once they are flattened. None stands for all."""
        for shape, real in self._real.items():
            if not real.all():
                if tuple(positions) in (shape, (real.numel(),)):
                    return real.flatten().nonzero()[:, 0].to(device)
                if tuple(positions) == shape[::-1]:
                    return real.T.flatten().nonzero()[:, 0].to(device)
        return None

    def without(self, values: Tensor) -> Tensor:
        """[..., width] as [rows, width], with no row for the padding."""
        rows, flat = self.rows(values.shape[:-1], values.device), values.reshape(-1, values.shape[-1])
        return flat if rows is None else flat.index_select(0, rows)


def _flattened(named: Sequence[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, value in named:
        yield from (
            _flattened([(str(k), v) for k, v in value.items()]) if isinstance(value, Mapping) else [(name, value)]
        )
