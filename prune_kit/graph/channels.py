"""Channel ids, and what a trace learns about them: which go together and which must stay."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prune_kit.graph.numbers import Source
from prune_kit.graph.reasons import FIXED_WIDTH, SHARES
from prune_kit.model.layers import Magnitude

FIXED = -1
Ids = np.ndarray
Labels = dict[int, Ids]


@dataclass
class WeightUse:
    """How a layer's weight is used. Axis 0 spans all of its groups, axis 1 one group."""

    groups: int = 1
    transposed: bool = False
    drops_whole_groups: bool = False
    macs: int = 0
    gates: int = 1  # outputs for each channel, as in an LSTM

    @property
    def output_axis(self) -> int:
        return int(self.transposed and not self.drops_whole_groups)


class Stored(NamedTuple):
    """The model's tensor that a value stands for, such as its cast or, if `flipped`, its transpose."""

    name: str
    flipped: bool = False


class Term(NamedTuple):
    """MACs that grow with the product of `widths`. If `weight` is given, they count towards that weight's MACs."""

    macs: int
    widths: list[Ids]
    weight: str | None


class Product(NamedTuple):
    """A reshape between one axis and several, as from channels to heads × head width.

    Channels can go along only one factor, and only later ops show which. `whole` has an axis for each of `factors`.
    """

    whole: Ids
    factors: list[Ids]
    inferred: int | None  # the factor that was given as -1
    reason: str  # why the channels stay whole, if no op shows which factor can be cut


class Sharing(NamedTuple):
    """A copy that may repeat key-value heads for their query heads. Later ops show whether it is attention.

    `keys` is None for a single key-value head. `grid` has the ids of all pairs, keys × copies, if they share an axis.
    """

    keys: Ids | None
    copies: Ids
    grid: Ids | None
    module: str
    place: str
    stated: bool  # the copies have an axis of their own whose size is an attribute, so they can follow any width


class Channels:
    """Gives an id to every position on the axes of a model's tensors, and follows the ids through activations.

    An axis with no label has a width that pruning cannot change, such as a batch, an image side or a model input.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.count = self.macs = 0
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.names = WeakIdKeyDictionary({tensor: name for name, tensor in tensors.items()})
        self.constants = WeakIdKeyDictionary(dict.fromkeys(tensors.values(), True))
        self.owned: dict[str, Labels] = {}
        self.weights: dict[str, WeightUse] = {}
        self.biases: set[str] = set()
        self.norm_scales: set[str] = set()
        self.protections: list[tuple[Ids, str]] = []
        self.results: list[Ids] = []
        self.stored = WeakIdKeyDictionary({tensor: Stored(name) for name, tensor in tensors.items()})
        self.parameters = {name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        self.magnitudes: dict[str, Magnitude] = {}
        self.nonzero = WeakIdKeyDictionary()  # tensors to which an epsilon was added, so that they are never zero
        self.terms: list[Term] = []
        self.consumed: list[Ids] = []  # summed over by a product
        self.heads: list[Ids] = []
        self.unless_heads: list[tuple[Ids, str]] = []
        self.if_used = WeakIdKeyDictionary()  # protections that apply only if an op reads the tensor
        self.products: list[Product] = []
        self.sharings: list[Sharing] = []
        self.fixed_copies: dict[str, str] = {}  # modules whose key-value heads must keep all their copies, and why
        self.copies: list[tuple[str, Ids]] = []  # copies of key-value heads that can be cut, by module
        self.factors: list[tuple[str, Ids]] = []  # the factors of each reshape, by module
        self.chunks: list[tuple[str, Ids]] = []  # the ids of one part of each `chunk`, by module
        # All integer attributes. The next fields list those that were used as the size of an axis, as the size of a
        # fixed axis, or as a factor of a size.
        self.sources: set[Source] = set()
        self.sizes: dict[Source, Ids] = {}
        self.stated: dict[Source, Ids] = {}  # attributes such as `num_features`, which the forward never reads
        self.fixed_sizes: set[Source] = set()
        self.multiples: list[tuple[tuple[Source, ...], Ids]] = []
        self.unread_sources: set[Source] = set()  # attributes that only methods other than `forward` read
        self._activations = WeakIdKeyDictionary()
        self._links: list[tuple[Ids, Ids]] = []

    def new(self, count: int) -> Ids:
        self.count += count
        return np.arange(self.count - count, self.count)

    def labels(self, tensor: Tensor) -> Labels:
        name = self.names.get(tensor)
        if name is None:
            self.protections += self.if_used.pop(tensor, [])
            return dict(self._activations.get(tensor, {}))
        if name not in self.owned:
            self.owned[name] = {axis: self.new(size) for axis, size in enumerate(self.shapes[name]) if size > 1}
        return dict(self.owned[name])

    def assign(self, tensor: Tensor, labels: Labels) -> None:
        if tensor not in self.names:
            self._activations[tensor] = {axis: ids for axis, ids in labels.items() if len(ids) > 1}
            self.results.extend(labels.values())

    def couple(self, first: Ids, second: Ids) -> None:
        first, second = np.broadcast_arrays(first, second)
        self._links.append((first.ravel(), second.ravel()))

    def protect(self, ids: Ids, reason: str) -> None:
        self.protections.append((ids, reason))

    def settle(self) -> None:
        """Make the decisions that need the whole trace. Protections that are added later don't change them."""
        for source in sorted(self.fixed_sizes & self.sizes.keys(), key=str):
            name = f"{source.module}.{source.attribute}".removeprefix(".")
            self.protect(self.sizes.pop(source), f"the attribute {name} holds their width, and a fixed width too")
        if self.sharings:
            self._settle_sharings()
        if self.products:
            self._settle_products()

    def _free_and_head(self, root: Ids) -> tuple[np.ndarray, np.ndarray]:
        free, head = np.ones(self.count, bool), np.zeros(self.count, bool)
        for ids, _ in self.protections:
            free[root[ids]] = False
        for ids in self.heads:
            head[root[ids]] = True
        return free, head

    def _settle_sharings(self) -> None:
        """Choose between removing key-value heads with all their query heads, and the same query heads of each."""
        root = self._roots()
        free, head = self._free_and_head(root)
        products_of: dict[int, list[Ids]] = {}
        for product in self.products:
            for ids in product.factors:
                products_of.setdefault(root[ids[0]], []).append(product.whole.ravel())
        losers = []
        goes: Ids | None
        stays: Ids | None
        for keys, copies, grid, module, place, stated in self.sharings:
            pairs = products_of.get(root[copies[0]], []) if grid is None else [grid.ravel()]
            is_attention = any(head[root[ids]].any() for ids in (copies, *pairs))
            # The queries and the output have a head's weights for each pair, and the keys and values for each key.
            # So with one copy left, 4 * keys of those remain, and with one key left, 2 * copies + 2.
            goes_further = keys is None or not free[root[keys]].any() or 2 * len(keys) <= len(copies) + 1
            if is_attention and goes_further and free[root[copies]].any() and module not in self.fixed_copies:
                self.copies.append((module, copies))
                goes, stays, why = copies, keys, f"{place} {SHARES}"
            elif is_attention or not stated:
                goes, stays, why = keys, copies, self.fixed_copies.get(module, f"{place} {FIXED_WIDTH}")
            else:
                continue
            if stays is not None:
                self.protect(stays, why)
                losers.append(root[stays])
            if goes is not None and grid is not None:
                self.couple(grid if goes is copies else grid.T, goes)
            if goes is not None and is_attention:
                self.heads += [goes, *pairs]
                self.factors += [(module, ids) for ids in pairs]
        lost = np.concatenate([root[:0], *losers])
        self.heads = [ids for ids in self.heads if not np.isin(root[ids], lost).all()]
        self.sharings = []

    def _settle_products(self) -> None:
        root = self._roots()
        (free, head), carries = self._free_and_head(root), np.zeros(self.count, bool)
        for whole, factors, inferred, reason in self.products:
            roots = [root[ids] for ids in factors]
            merits = [
                (head[own].any(), free[own].any(), carries[own].any(), place == inferred)
                for place, own in enumerate(roots)
            ]
            best = max(merits)
            carrier = merits.index(best) if merits.count(best) == 1 or not best[1] else None
            for place, ids in enumerate(factors):
                if place == carrier:
                    self.couple(np.moveaxis(whole, place, -1), ids)
                    carries[roots[place]] = True
                else:
                    self.protect(ids, reason)
                    free[roots[place]] = False
            if carrier is None:
                self.protect(whole.ravel(), reason)
        self.products = []

    def roots(self) -> Ids:
        """For each id, the lowest id that it is coupled to, directly or not."""
        self.settle()
        return self._roots()

    def _roots(self) -> Ids:
        root = np.arange(self.count)
        if not self._links:
            return root
        first, second = (np.concatenate(side) for side in zip(*self._links))
        while len(first):
            np.minimum.at(root, np.maximum(first, second), np.minimum(first, second))
            while not np.array_equal(jumped := root[root], root):
                root = jumped
            first, second = root[first], root[second]
            apart = first != second
            first, second = first[apart], second[apart]
        return root
