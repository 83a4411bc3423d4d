"""Seconds as a function of widths: a cost for each op's calls, MACs and bytes, fitted to measurements."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from prune_kit.latency.workload import BYTES, CALL, MACS, TILES, WEIGHTED_KINDS, Workload, stepped
from prune_kit.model.naming import is_within

# Regularisation: the weight of a fit's prior, relative to a measurement's relative error.
PULL_TO_KIND = 0.1
PULL_TO_EVEN_SPLIT = 0.02


class LatencyModel:
    """Predicts the time of the ops that depend on a width. Other ops and launch overhead are not included."""

    def __init__(self, workload: Workload, costs: np.ndarray) -> None:
        self.workload, self.costs = workload, costs
        self._by_pair = workload.by_pair(costs)
        self._pairs_of_group = [np.flatnonzero(touched) for touched in workload.per_unit[workload.pairs].any(1).T]

    def each_op(self, kept: np.ndarray) -> np.ndarray:
        return (self.workload.features(kept) * self.costs).sum(1)

    def total(self, kept: np.ndarray) -> float:
        pairs = self.workload.pairs
        return float((stepped(self.workload.widths(kept)[pairs], pairs) * self._by_pair).sum())

    def saved(self, before: np.ndarray, after: np.ndarray) -> float:
        return self.total(before) - self.total(after)

    def unit_costs(self, kept: np.ndarray, groups: np.ndarray, upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
        """Seconds saved per unit by each cut from `upper` to `lower`. Within a hardware tile, that is zero or less."""
        saved = np.zeros(len(groups))
        for group in np.unique(groups):
            own, touched = groups == group, self._pairs_of_group[group]
            pairs, changes = self.workload.pairs[touched], np.append(upper[own], lower[own]) - kept[group]
            widths = self.workload.widths(kept)[pairs] + changes[:, None, None] * self.workload.per_unit[pairs, group]
            before, after = (stepped(widths, pairs) * self._by_pair[touched]).sum((1, 2)).reshape(2, -1)
            saved[own] = before - after
        return saved / (upper - lower)

    def without(self, modules: Collection[str]) -> LatencyModel:
        stays = np.array([not is_within(op.module, modules) for op in self.workload.ops], dtype=bool)
        return LatencyModel(self.workload, self.costs * stays[:, None])

    def fused(self) -> LatencyModel:
        """The model under a compiler that fuses the ops between two weighted ops into one pass over memory."""
        weighted = self.workload.of_kind(WEIGHTED_KINDS)
        return LatencyModel(self.workload, self.costs * (weighted | np.append(True, weighted[:-1]))[:, None])


def fit_to_ops(workload: Workload, probes: Sequence[np.ndarray], seconds: np.ndarray) -> LatencyModel:
    """Fit a cost for each kind of op, then scale it for each op. `seconds[probe, op]` is NaN where unknown."""
    features, known = np.stack([workload.features(kept) for kept in probes]), np.isfinite(seconds)
    costs = np.zeros(features.shape[1:])
    for kind in {op.kind for op in workload.ops}:
        members = workload.of_kind([kind])
        if (samples := known & members).any():
            weights = seconds[samples] ** -0.5  # between absolute and relative error
            costs[members] = _nonnegative_fit(features[samples] * weights[:, None], seconds[samples] * weights)
    for op in np.flatnonzero(known.any(0)):
        relative = (features[:, op] * costs[op] / seconds[:, op, None])[known[:, op]]
        parts = np.stack([relative[:, part].sum(1) for part in (CALL, MACS, BYTES)], 1)
        for part, scale in zip((CALL, MACS, BYTES), _scales(parts, PULL_TO_KIND)):
            costs[op, part] *= scale
    return LatencyModel(workload, costs)


def fit_to_totals(workload: Workload, probes: Sequence[np.ndarray], seconds: np.ndarray) -> LatencyModel:
    """Fit a few costs and a tile size to timings of whole models. The first probe is the dense model."""
    features = np.stack([workload.features(kept) for kept in probes])
    families = [workload.of_kind(kinds) for kinds in (["pointwise", "dense"], ["grouped"], ["depthwise"])]
    fits = []
    for tile in range(len(TILES)):
        cells = [(family, MACS.start + tile) for family in families] + [(slice(None), BYTES.start + tile)]
        amounts = np.stack([features[:, ops, column].sum(1) for ops, column in cells], 1)
        # The prior gives a third of the dense time each to MACs, to bytes and to what no width changes.
        prior = seconds[0] / 3 / np.maximum([*[amounts[0, :-1].sum()] * len(families), amounts[0, -1]], 1)
        parts = np.column_stack([amounts * prior, np.full(len(probes), seconds[0] / 3)])
        scales = _scales(parts / seconds[:, None], PULL_TO_EVEN_SPLIT)
        costs = np.zeros(features.shape[1:])
        for (ops, column), cost in zip(cells, prior * scales[:-1]):
            costs[ops, column] = cost
        # The remaining error is spread over the ops, by the smallest correction that explains it.
        fractions = np.column_stack([(features * costs).sum(2), parts[:, -1] * scales[-1]]) / seconds[:, None]
        misfit = 1 - fractions.sum(1)
        weights = np.linalg.solve(fractions @ fractions.T + PULL_TO_EVEN_SPLIT**2 * np.eye(len(probes)), misfit)
        fits.append((misfit @ weights, costs * np.maximum(1 + weights @ fractions[:, :-1], 0.1)[:, None]))
    return LatencyModel(workload, min(fits, key=lambda fit: fit[0])[1])


def _scales(parts: np.ndarray, pull: float) -> np.ndarray:
    """A scale near 1 for each column, so that each row sums to 1."""
    rows, columns = parts.shape
    matrix, wanted = np.vstack([parts, pull * np.eye(columns)]), np.append(np.ones(rows), np.full(columns, pull))
    return _nonnegative_fit(matrix, wanted)


def _nonnegative_fit(matrix: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Least squares with no negative cost, by Lawson and Hanson's active sets."""
    norms = np.maximum(np.linalg.norm(matrix, axis=0), 1e-300)
    matrix, solution = matrix / norms, np.zeros(len(norms))
    for _ in range(3 * len(norms)):
        gains = np.where(solution > 0, 0, matrix.T @ (wanted - matrix @ solution))
        if gains.max() <= 1e-9 * np.linalg.norm(wanted):
            break
        active = (solution > 0) | (np.arange(len(norms)) == gains.argmax())
        while True:
            trial = np.zeros_like(solution)
            trial[active] = np.linalg.lstsq(matrix[:, active], wanted)[0]
            if not len(negative := np.flatnonzero(trial < 0)):
                break
            room = solution[negative] / (solution - trial)[negative]
            solution = np.maximum(solution + room.min() * (trial - solution), 0)
            active[negative[room.argmin()]] = False
        solution = trial
    return solution / norms
