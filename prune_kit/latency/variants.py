"""The copy of the model that is timed, and narrower copies of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from prune_kit.graph.groups import Graph
from prune_kit.model.copying import device_of, scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.naming import is_within
from prune_kit.model.nested import tensors_in
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.slicing import slicing


class Variants:
    def __init__(self, model: nn.Module, example: Example, graph: Graph | None) -> None:
        """`model` must be a scratch copy."""
        self.dense, self.example, self.device, self._graph = model, example, device_of(model), graph
        if example.outside:
            for name, module in self.dense.named_modules():
                if is_within(name, example.outside) and not is_within(name.rpartition(".")[0], example.outside):
                    module.forward = _CachedForward(module.forward)
            example.run(self.dense)

    def edited(self, plan: Plan) -> nn.Module:
        plan.apply(model := scratch_copy(self.dense))
        return model

    def narrowed(self, kept: np.ndarray, base: Plan | None = None) -> nn.Module:
        """A copy with `kept` units in each group. It keeps the first ones, since the choice doesn't affect time."""
        graph, model = self._graph, self.edited(base or Plan())
        assert graph is not None
        ends = graph.starts + kept
        slicing(graph, np.arange(graph.sizes.sum()) < ends[graph.group_of_unit], model).apply(model)
        return model

    def deployed(self, model: nn.Module) -> nn.Module:
        """A module whose forward makes the example's call."""
        return model if self.example.call is Example.call else _Called(model, self.example.call).eval()


class _Called(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.model, *args, **kwargs)


class _CachedForward:
    """Caches the outputs of a module outside the network, such as a teacher, so that its time is not measured."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._outputs: dict[tuple[tuple[int, ...], ...], Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shapes = tuple(tuple(tensor.shape) for tensor in tensors_in((args, kwargs)))
        if shapes not in self._outputs:
            self._outputs[shapes] = self._forward(*args, **kwargs)
        return self._outputs[shapes]
