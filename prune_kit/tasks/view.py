"""One sample's answer, in a form that a page can show without knowing the task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

ClassNames = Callable[[int], str]
MOST_NUMBERS = 8


class Box(NamedTuple):
    """Its edges are (left, top, right, bottom), as fractions of the image."""

    edges: Sequence[float]
    label: int
    caption: str


@dataclass(frozen=True, kw_only=True)
class View:
    lines: Sequence[str] = ()
    tokens: Sequence[str] = ()
    """What the model says at each position."""
    picture: Tensor | None = None
    """[1 or 3, height, width], on any scale."""
    mask: Tensor | None = None
    """The class of each pixel. `legend` describes the largest classes."""
    legend: Sequence[tuple[int, str]] = ()
    boxes: Sequence[Box] | None = None
    """The surest first."""
    vector: Tensor | None = None
    """It is shown by the other sample that it lies nearest to."""


def numbers(values: Tensor) -> View:
    shown = [f"{value:.4g}" for value in values.flatten()[:MOST_NUMBERS].tolist()]
    return View(lines=[", ".join(shown) + ", …" * (values.numel() > MOST_NUMBERS)])
