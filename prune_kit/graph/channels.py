"""Channel ids, and what a trace learns about them: which go together and which must stay."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Ids = np.ndarray
Labels = dict[int, Ids]


@dataclass
class WeightUse:
    """How a conv or linear weight is used. Axis 0 spans all of its groups, axis 1 one group."""

    groups: int = 1
    transposed: bool = False
    drops_whole_groups: bool = False
    macs: int = 0

    @property
    def output_axis(self) -> int:
        return int(self.transposed and not self.drops_whole_groups)


class Channels:
    """Gives an id to every position on the axes of a model's tensors, and follows the ids through activations.

    An axis with no label has a width that pruning cannot change, such as a batch, an image side or a model input.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.count = 0
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.names = WeakIdKeyDictionary({tensor: name for name, tensor in tensors.items()})
        self.constants = WeakIdKeyDictionary(dict.fromkeys(tensors.values(), True))
        self.owned: dict[str, Labels] = {}
        self.weights: dict[str, WeightUse] = {}
        self.biases: set[str] = set()
        self.norm_scales: set[str] = set()
        self.protections: list[tuple[Ids, str]] = []
        self.results: list[Ids] = []
        self._activations = WeakIdKeyDictionary()
        self._links: list[tuple[Ids, Ids]] = []

    def new(self, count: int) -> Ids:
        self.count += count
        return np.arange(self.count - count, self.count)

    def labels(self, tensor: Tensor) -> Labels:
        name = self.names.get(tensor)
        if name is None:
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

    def roots(self) -> Ids:
        """For each id, the lowest id that it is coupled to, directly or not."""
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
