"""Follows a dry training step: which modules it calls, and which parameters reach its loss."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from prune_kit.compat.pytorch import tree_map_only
from prune_kit.model.copying import device_of
from prune_kit.model.example import Example
from prune_kit.model.modes import sandbox
from prune_kit.model.nested import tensors_in


@dataclass
class Call:
    """An outermost call of a module, and the parameters that it used."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    used: int = 0


class Flow(TorchFunctionMode):
    """Follows which parameters each tensor depends on, with or without gradients. A set of them is an int's bits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.bit = {id(parameter): 1 << place for place, parameter in enumerate(module.parameters())}
        self.uses: list[tuple[int, int]] = []  # an op's own parameters, and all that its inputs depend on
        self.calls: list[Call] = []
        self.reached = 0  # by the gradient of the result
        self.failure: Exception | None = None
        self._sources = WeakTensorKeyDictionary()
        self._depth = 0

    @property
    def used(self) -> int:
        return union(own for own, _ in self.uses)

    def bits(self, tensors: Iterable[Tensor]) -> int:
        return union(self.bit.get(id(tensor), 0) for tensor in tensors)

    def enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._depth:
            self.calls.append(Call(name, *tree_map_only(Tensor, lambda value: value.detach().clone(), (args, kwargs))))
        self._depth += 1

    def leave(self, *_: Any) -> None:
        self._depth -= 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        inputs, outputs = list(tensors_in((args, kwargs))), list(tensors_in(output))
        own = self.bits(inputs)
        sources = own | union(self._sources.get(tensor, 0) for tensor in inputs)
        for tensor in outputs:
            self._sources[tensor] = sources
        if own and outputs:
            self.uses.append((own, sources))
            if self._depth:
                self.calls[-1].used |= own
        return output


def union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def watch(copy: nn.Module, example: Example) -> Flow:
    flow = Flow(copy)
    args, kwargs = example.inputs_for(copy)
    with ExitStack() as hooks:
        for name, module in copy.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                enter = module.register_forward_pre_hook(partial(flow.enter, name), with_kwargs=True, prepend=True)
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(flow.leave, always_call=True))
        try:
            with sandbox(device_of(copy)), torch.enable_grad(), flow:
                result = example.call(copy, *args, **kwargs)
            flow.reached = flow.bits(leaves(result))
        except Exception as error:  # the user's step can raise anything
            flow.failure = error
    return flow


def leaves(losses: Any) -> Iterator[Tensor]:
    pending, seen = [loss.grad_fn for loss in tensors_in(losses)], set()
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
