"""The ops of one forward, in order, with the flow of values between them. It can be read, or run again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prune_kit.compat.pytorch import view_base
from prune_kit.graph.call import op_name
from prune_kit.graph.opening import OpenMode
from prune_kit.model.example import Example
from prune_kit.model.naming import named_tensors
from prune_kit.model.nested import tensors_in

# These pick rows by their values, as a detector picks its boxes.
SELECTIONS = {"topk", "sort", "argsort", "nonzero", "masked_select", "unique", "multinomial", "torchvision.nms"}
SUMS = ("add", "iadd")


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor as one op left it: an op that works in place makes a new value. `step` is -1 for an input."""

    step: int
    shape: torch.Size
    bytes: int
    is_float: bool


@dataclass(frozen=True)
class Stored:
    """One of the model's parameters or buffers."""

    name: str


@dataclass(frozen=True, eq=False)
class OpCall:
    """One op. In its arguments, `Value` and `Stored` replace the tensors. Any remaining tensor is a constant."""

    op: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[Value]
    stored: list[str]
    outputs: list[Value]
    aliases: bool  # its result shares memory with an input
    writes: bool  # it changes an input

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@dataclass
class ModuleCall:
    """The steps `start:stop` ran inside the module. `inputs` has None for a tensor that no op made."""

    name: str
    start: int
    inputs: list[Value | None]
    stop: int = 0
    result: Value | None = None  # the first tensor that it returned
    outputs: int | None = None  # the length of the tuple that it returned


def substituted(value: Any, substitute: Callable[[Any], Any]) -> Any:
    """Map over plain containers, several times as fast as a pytree does."""
    if type(value) in (tuple, list):
        return type(value)([substituted(item, substitute) for item in value])
    if type(value) is dict:
        return {key: substituted(item, substitute) for key, item in value.items()}
    return substitute(value)


class Tape(OpenMode):
    """Records the ops of `example` on `model`, which must be a copy. `calls` are in the order in which they began."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        super().__init__()
        self.steps: list[OpCall] = []
        self.calls: list[ModuleCall] = []
        self._stored = {id(tensor): Stored(name) for name, tensor in reversed(named_tensors(model).items())}
        self._values, self._open = WeakIdKeyDictionary(), list[ModuleCall]()
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = partial(self._enter, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            output = replace(example, call=partial(self._record, example.call)).run(model)
        self.outputs: list[Value | None] = [self._values.get(tensor) for tensor in tensors_in(output)]
        self._values.clear()

    def _record(self, call: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.inputs = [self._new(tensor, -1) for tensor in tensors_in((args, kwargs))]
        with self:
            return call(model, *args, **kwargs)

    def _new(self, tensor: Tensor, step: int) -> Value:
        size = tensor.numel() * tensor.element_size()
        self._values[tensor] = value = Value(step, tensor.shape, size, tensor.is_floating_point())
        return value

    def _enter(self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = [self._values.get(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        self._open.append(ModuleCall(name, len(self.steps), inputs))
        self.calls.append(self._open[-1])

    def _leave(self, _: nn.Module, args: Any, output: Any) -> None:
        call, first = self._open.pop(), next(tensors_in(output), None)
        call.stop, call.result = len(self.steps), None if first is None else self._values.get(first)
        call.outputs = len(output) if isinstance(output, tuple) else None

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output, name = func(*args, **kwargs), op_name(func)
        results = results_of(name, args, output)
        if not results:
            return output
        reads: list[Value] = []
        stored: list[str] = []
        given: list[Tensor] = []

        def symbol(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            given.append(item)
            if own := self._stored.get(id(item)):
                stored.append(own.name)
                return own
            if value := self._values.get(item):
                reads.append(value)
            return value or item.clone()

        own_args, own_kwargs = substituted((tuple(args), kwargs), symbol)
        aliases = any(view_base(results[0]) is view_base(tensor) for tensor in given)
        spelt = getattr(func, "__name__", "")
        marked = spelt.startswith("__i") or (spelt.endswith("_") and not spelt.endswith("__"))
        writes = aliases and (marked or name == "setitem" or bool(own_kwargs.get("inplace")))
        outputs = [self._new(tensor, len(self.steps)) for tensor in results]
        self.steps.append(OpCall(func, name, own_args, own_kwargs, reads, stored, outputs, aliases, writes))
        return output

    @cached_property
    def readers(self) -> dict[Value, list[int]]:
        """The steps that read each value. Being an output counts as a step after the last."""
        found: dict[Value, list[int]] = defaultdict(list)
        for index, step in enumerate(self.steps):
            for value in dict.fromkeys(step.reads):
                found[value].append(index)
        for output in filter(None, self.outputs):
            found[output].append(len(self.steps))
        return found

    @cached_property
    def users(self) -> dict[str, list[tuple[int, OpCall]]]:
        """The steps that read each stored tensor."""
        found = defaultdict(list)
        for index, step in enumerate(self.steps):
            for name in dict.fromkeys(step.stored):
                found[name].append((index, step))
        return found

    def only_reader(self, value: Value) -> OpCall | None:
        readers = self.readers.get(value, [])
        return self.steps[readers[0]] if len(readers) == 1 and readers[0] < len(self.steps) else None

    @cached_property
    def useful(self) -> set[int]:
        """The steps that an output depends on, and the step after the last."""
        found = {len(self.steps)}
        for index in reversed(range(len(self.steps))):
            if any(reader in found for value in self.steps[index].outputs for reader in self.readers.get(value, ())):
                found.add(index)
        return found

    @cached_property
    def live_bytes(self) -> np.ndarray:
        """The bytes of activations that are still needed just before each step."""
        changes = np.zeros(len(self.steps) + 2)
        for value, readers in self.readers.items():
            if readers:
                changes[[value.step + 1, readers[-1] + 1]] += value.bytes, -value.bytes
        return changes.cumsum()

    @property
    def written_bytes(self) -> int:
        """An estimate of the bytes that autograd keeps for the backward pass."""
        return sum(value.bytes for step in self.steps if not step.aliases for value in step.outputs)

    @property
    def selects(self) -> bool:
        return any(step.name in SELECTIONS for step in self.steps)


def results_of(name: str, args: Sequence[Any], output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    if name == "setitem":
        return [args[0]]
    return list(tensors_in(output)) if isinstance(output, tuple | list) and not isinstance(output, torch.Size) else []
