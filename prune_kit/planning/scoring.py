"""The live tensors that a strategy scores and masks, and the one call of the op that sums them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from prune_kit.compat.pytorch import below_autograd
from prune_kit.model.layers import Layer, SumsByLayer, find_layers, pair_sums
from prune_kit.model.live import LiveTensors
from prune_kit.model.naming import tensor_slots
from prune_kit.planning.strategy import Strategy


def summed_layers(strategy: Strategy, model: nn.Module, outside: Sequence[str]) -> list[Layer]:
    """The layers that the strategy scores by (K,C) sums, and then all other convs."""
    first = strategy.layers if strategy.scores_pairs else []
    listed = {layer.weight for layer in first}
    return first + [one for one in find_layers(model, outside)[0] if one.weight not in listed and len(one.shape) > 2]


class LiveLayers:
    """Getters for those of a strategy's tensors that `model` still has. A shrink may have removed modules."""

    def __init__(self, model: nn.Module, strategy: Strategy, summed: list[Layer]) -> None:
        live, present = LiveTensors(model), tensor_slots(model).keys()
        self.by_name = live.by_name
        self.weights = live.getter(layer.weight for layer in strategy.layers if layer.weight in present)
        self.masked = live.getter(name for name in strategy.masked if name in present)
        self.summed = [layer for layer in summed if layer.weight in present]
        self._summed_weights = live.getter(layer.weight for layer in self.summed)
        self._pairs = sum(layer.pairs for layer in strategy.layers) if strategy.scores_pairs else None

    def sums(self) -> tuple[Tensor, SumsByLayer]:
        """The (K,C) sums as one flat tensor, and by layer name."""
        with below_autograd():
            sums = pair_sums(self._summed_weights())
        return sums.flat, SumsByLayer(self.summed, sums)

    def of_the_strategy(self, flat: Tensor | None) -> Tensor | None:
        return None if flat is None or self._pairs is None else flat[: self._pairs]
