"""Makes top-k and NMS select the same rows in two forwards, so that their outputs can be compared row by row."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from prune_kit.graph.call import op_name
from prune_kit.graph.tape import OpCall, Tape, substituted
from prune_kit.model.example import Example

RANKINGS = {"topk": 2, "sort": 1}  # these give values and indices. The number is the place of their `dim`.
INDEXINGS = {"argsort", "nonzero", "argwhere", "multinomial", "torchvision.nms"}
MASKINGS = {"getitem", "setitem", "masked_select"}
COMPARISONS = {"gt", "ge", "lt", "le"}


def picks_rows(tape: Tape, step: OpCall) -> bool:
    """Whether the step's result has an order or a length that depends on the values."""
    if step.name in MASKINGS:
        return any(value.step >= 0 and tape.steps[value.step].name in COMPARISONS for value in step.reads[1:])
    return step.name in RANKINGS or _gives_indices(step.name, step.args)


def _gives_indices(name: str, args: Any) -> bool:
    return name in INDEXINGS or (name == "where" and len(args) == 1)


class Picks(TorchFunctionMode):
    """Records the rows that a forward picks. With a `leader`, the forward takes the rows that the leader took."""

    def __init__(self, leader: Picks | None = None) -> None:
        super().__init__()
        self._leader, self._used = leader, Counter[Any]()
        self._made: dict[Any, list[Any]] = defaultdict(list)

    def during(self, call: Example) -> Example:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return call.call(*args, **kwargs)

        return replace(call, call=run)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op_name(func), kwargs or {}
        if name in MASKINGS and len(args) > 1:
            args = (args[0], substituted(args[1], self._same_mask), *args[2:])
        result = func(*args, **kwargs)
        if not (args and isinstance(args[0], Tensor)):
            return result
        if _gives_indices(name, args):
            return self._same((name, args[0].shape), result)
        if name in RANKINGS:
            indices = self._same((name, args[0].shape), result[1])
            axis = args[RANKINGS[name]] if len(args) > RANKINGS[name] else kwargs.get("dim", -1)
            return type(result)((args[0].gather(axis, indices), indices)) if self._leader else result
        return result

    def _same_mask(self, index: Any) -> Any:
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
        return self._same(("mask", index.shape), index) if is_mask else index

    def _same(self, kind: Any, picked: Any) -> Any:
        """Record a selection, or return the leader's matching one, if it has one. They match by op, shape and order."""
        if self._leader is None:
            self._made[kind].append(substituted(picked, Tensor.clone))  # the forward may write to it
            return picked
        place, theirs = self._used[kind], self._leader._made.get(kind, ())  # noqa: SLF001
        self._used[kind] += 1
        return substituted(theirs[place], Tensor.clone) if place < len(theirs) else picked
