"""Checks the scores against real cuts, for each kind of layer.

Scores follow gradients, which tell little about a large change. Within one model, they have put the loss from one kind
of layer at six times the true one, and that from another at a hundredth.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

MOST_KINDS = 8  # each takes one trial, so those that cost the least share the last one


def kinds_of(names: Sequence[str], costs: np.ndarray) -> np.ndarray:
    """A number for each group, from 0 for the kind that costs the most. The same layer of each block is one kind."""
    parts = (name.rpartition(".") for name in names)
    paths = [re.sub(r"\d+", "", f"{blocks}.") + ("" if layer.isdigit() else layer) for blocks, _, layer in parts]
    kinds = np.unique(paths, return_inverse=True)[1]
    ranks = (-np.bincount(kinds, costs)).argsort(kind="stable").argsort()
    return np.minimum(ranks[kinds], MOST_KINDS - 1)


def corrections(kinds: np.ndarray, predicted: np.ndarray, measure: Callable[[np.ndarray], float]) -> np.ndarray:
    """For each group, the factor that brings its kind's `predicted` loss to the true one.

    `measure` gives the true loss when only the groups that it is given are cut.
    """
    totals = np.bincount(kinds, predicted)
    if np.count_nonzero(totals) < 2:
        return np.ones(len(kinds))
    factors = np.array([measure(kinds == kind) / total if total else 0 for kind, total in enumerate(totals)])
    known = (factors > 0) & np.isfinite(factors)
    return np.where(known, factors / np.median(factors[known]), 1)[kinds] if known.any() else np.ones(len(kinds))
