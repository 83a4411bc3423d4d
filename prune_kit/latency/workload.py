"""The operations and bytes of each op whose size depends on a width, for any widths."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from prune_kit.compat.pytorch import tree_leaves, view_base, write_count
from prune_kit.graph.call import op_name
from prune_kit.graph.channels import Ids, Labels
from prune_kit.graph.groups import FIXED, Graph, units_by_id
from prune_kit.graph.layer_rules import WEIGHTED_OPS
from prune_kit.graph.tracer import Tracer
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in

# Time is not smooth in a width: hardware pads it to whole tiles, or runs a slower kernel if it is not aligned.
TILES = (1, 8, 16, 32, 64, 128)
ALIGNMENTS = (8, 16, 32, 64)
VARIANTS = len(TILES) + len(ALIGNMENTS)
# The columns of `Workload.features`.
CALL, MACS, BYTES = slice(0, 1), slice(1, 1 + VARIANTS), slice(1 + VARIANTS, 1 + 2 * VARIANTS)
WEIGHTED_KINDS = ("pointwise", "dense", "grouped", "depthwise")
NO_WIDTH = 0

Shape = tuple[int, ...]


class Operand(NamedTuple):
    shape: Shape
    widths: dict[int, int]  # for each axis that can shrink, its index in `Workload.widths`


@dataclass(frozen=True)
class Op:
    name: str
    occurrence: int  # how many calls of that name came before
    module: str
    kind: str
    settings: str  # everything that its time depends on, other than the shapes
    operands: list[Operand]

    def shapes(self, widths: np.ndarray) -> list[Shape]:
        return [
            tuple(round(widths[shrinking[axis]]) if axis in shrinking else size for axis, size in enumerate(shape))
            for shape, shrinking in self.operands
        ]


class _Seen(NamedTuple):
    name: str
    occurrence: int
    module: str
    kind: str
    settings: str
    macs: int
    tensors: list[tuple[Shape, int, Labels]]  # shape, bytes per element, and channel ids


class _Recorder(Tracer):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.seen: list[_Seen] = []
        self._calls: Counter[str] = Counter()

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs, name, macs = list(tensors_in((args, kwargs))), op_name(func), self.macs
        versions = [write_count(tensor) for tensor in inputs]
        output = super().handle(func, args, kwargs)
        outputs = list(tensors_in(output))
        if not outputs:
            return output
        self._calls[name] += 1
        sources = {id(view_base(tensor)) for tensor in inputs}
        wrote = versions != [write_count(tensor) for tensor in inputs]
        if wrote or any(id(view_base(tensor)) not in sources for tensor in outputs):  # views cost nothing
            tensors = [(tuple(t.shape), t.element_size(), self.channels.labels(t)) for t in inputs + outputs]
            settings = repr([wrote, *map(_describe, tree_leaves((args, kwargs, output)))])
            kind = self._kind(name, inputs)
            self.seen.append(
                _Seen(name, self._calls[name] - 1, self._modules[-1], kind, settings, self.macs - macs, tensors)
            )
        return output

    def _kind(self, name: str, inputs: list[Tensor]) -> str:
        use = self.channels.weights.get(self.channels.names.get(inputs[1])) if name in WEIGHTED_OPS else None
        if use is None:
            return name
        if use.groups > 1:
            return "depthwise" if inputs[1].shape[1] == 1 else "grouped"
        return "pointwise" if math.prod(inputs[1].shape[2:]) == 1 else "dense"


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, np.argsort(value.stride(), kind="stable").tolist()
    return value if isinstance(value, int | float | str) else type(value).__name__


class Workload:
    """Each op's MACs and bytes are sums of terms, and each term is an amount times at most two widths.

    `pairs` lists the pairs of widths that occur.
    """

    def __init__(self, model: nn.Module, example: Example, graph: Graph) -> None:
        recorder = _Recorder(model)
        recorder.run(example.run, count_macs=True)
        group_of = np.append(graph.group_of_unit, FIXED)[units_by_id(graph, recorder.channels)] + 1
        # A width is stored as its number of fixed positions, followed by its number of positions in each group.
        widths = {(1, *[0] * len(graph.groups)): NO_WIDTH}

        def width_of(ids: Ids) -> int:
            counts = np.bincount(group_of[ids], minlength=len(graph.groups) + 1)
            return widths.setdefault(tuple(counts.tolist()), len(widths)) if counts[1:].any() else NO_WIDTH

        self.ops: list[Op] = []
        terms = []
        for seen in recorder.seen:
            operands = [
                Operand(shape, {axis: width for axis, ids in labels.items() if (width := width_of(ids))})
                for shape, _, labels in seen.tensors
            ]
            if not any(operand.widths for operand in operands):
                continue
            amounts = [(BYTES, o, math.prod(o.shape) * size) for o, (_, size, _) in zip(operands, seen.tensors)]
            if seen.kind in WEIGHTED_KINDS:
                amounts.append((MACS, operands[1], seen.macs))
            for columns, (shape, shrinking), amount in amounts:
                axes = sorted(shrinking)[:2]
                first, second = [*(shrinking[axis] for axis in axes), NO_WIDTH, NO_WIDTH][:2]
                terms.append((len(self.ops), columns.start, first, second, amount / math.prod(shape[a] for a in axes)))
            self.ops.append(Op(seen.name, seen.occurrence, seen.module, seen.kind, seen.settings, operands))

        table, counts = np.array(terms).reshape(-1, 5), np.array(list(widths))
        self._fixed, self.per_unit = counts[:, 0], counts[:, 1:] / graph.sizes
        self.pairs, self._pair = np.unique(table[:, 2:4].astype(np.int64), axis=0, return_inverse=True)
        self._cells = table[:, :1].astype(np.int64), table[:, 1:2].astype(np.int64) + np.arange(VARIANTS)
        self._amounts = table[:, 4:]

    def widths(self, kept: np.ndarray) -> np.ndarray:
        return self._fixed + self.per_unit @ kept

    def features(self, kept: np.ndarray) -> np.ndarray:
        """For each op: 1 for the call, then its MACs and its bytes for each tile size and alignment."""
        features = np.zeros((len(self.ops), BYTES.stop))
        features[:, CALL] = 1
        np.add.at(features, self._cells, self._amounts * stepped(self.widths(kept)[self.pairs], self.pairs)[self._pair])
        return features

    def by_pair(self, costs: np.ndarray) -> np.ndarray:
        """Costs for each op's features, as costs for the variants of each pair of widths."""
        result = np.zeros((len(self.pairs), VARIANTS))
        np.add.at(result, self._pair, self._amounts * costs[self._cells])
        return result

    def of_kind(self, kinds: Iterable[str]) -> np.ndarray:
        return np.isin([op.kind for op in self.ops], list(kinds))


def stepped(widths: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The product of each pair of `widths`, [..., pairs, 2], padded to each tile size.

    Then, for each alignment, the unpadded product if a width is not a multiple of it, and else 0.
    """
    widths, real = widths.round()[..., None], (pairs != NO_WIDTH)[..., None]
    padded = np.where(real, np.ceil(widths / TILES) * TILES, 1).prod(-2)
    missed = (real & (widths % ALIGNMENTS != 0)).any(-2)
    return np.concatenate([padded, padded[..., :1] * missed], -1)
