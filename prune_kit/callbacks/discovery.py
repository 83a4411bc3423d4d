"""Learns from one dry training_step how the network is called, and which modules are no part of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from prune_kit.callbacks.dry_run import Step, training_step, transferred
from prune_kit.compat.pytorch import tree_map_only
from prune_kit.model.copying import device_of, plain_copy, scratch_copy
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.modes import enter_training, sandbox
from prune_kit.model.naming import is_within, named_modules, nearest
from prune_kit.model.nested import tensors_in


@dataclass(frozen=True)
class Usage:
    """`traced` is a small example to analyse, and `timed` one of a real size.

    `call` runs the network on the arguments that the submodule called `receiver` gets in training. Where training
    enters the network in several places, `receiver` is None, and `call` takes the whole batch.
    """

    traced: Example
    timed: Example
    receiver: str | None
    call: Callable[..., Any]


@dataclass
class _Call:
    """An outermost call of a module, and the parameters that it used."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    used: int = 0


class _Flow(TorchFunctionMode):
    """Follows which parameters each tensor depends on, with or without gradients. A set of them is an int's bits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.bit = {id(parameter): 1 << place for place, parameter in enumerate(module.parameters())}
        self.uses: list[tuple[int, int]] = []  # an op's own parameters, and all that its inputs depend on
        self.calls: list[_Call] = []
        self._sources = WeakTensorKeyDictionary()
        self._depth = 0

    def bits(self, tensors: Iterable[Tensor]) -> int:
        return _union(self.bit.get(id(tensor), 0) for tensor in tensors)

    def enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._depth:
            self.calls.append(_Call(name, *tree_map_only(Tensor, lambda value: value.detach().clone(), (args, kwargs))))
        self._depth += 1

    def leave(self, *_: Any) -> None:
        self._depth -= 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        inputs, outputs = list(tensors_in((args, kwargs))), list(tensors_in(output))
        own = self.bits(inputs)
        sources = own | _union(self._sources.get(tensor, 0) for tensor in inputs)
        for tensor in outputs:
            self._sources[tensor] = sources
        if own and outputs:
            self.uses.append((own, sources))
            if self._depth:
                self.calls[-1].used |= own
        return output


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def find_network(module: LightningModule, name: str) -> nn.Module:
    modules = named_modules(module)
    if name not in modules:
        raise ValueError(f"module={name!r} is no submodule. Nearest: {nearest(name, set(modules) - {''})}.")
    return modules[name]


def discover(trainer: Trainer, network: str, batch: Any) -> Usage:
    module = trainer.lightning_module
    copy = plain_copy(module)
    enter_training(copy)
    # Two samples show as much as the whole batch does, unless the step insists on its size.
    for sample in (first_samples(batch, 2), batch):
        flow, losses, failure = _watch(
            copy, Example((sample,), call=lambda copy, sample: training_step(copy, trainer, sample))
        )
        if failure is None:
            break
    given = _given_example(trainer)
    if failure and given:
        flow, losses, _ = _watch(copy, given)
    inside = _network_parameters(trainer, copy, flow, None if failure else losses)
    if network:
        inside |= 0 if inside & flow.bits(find_network(copy, network).parameters()) else -1
        inside &= flow.bits(find_network(copy, network).parameters())
    calls = [call for call in flow.calls if call.used & inside]
    outside = tuple(_outside(find_network(copy, network), flow, inside, ""))

    entries = {call.name for call in calls}
    entry = calls[0].name if len(entries) == 1 else None
    if failure and not (given or entry is not None):
        raise ValueError(
            f"training_step fails on a copy of the module ({first_line(failure)}). If it works on the module itself, "
            "set example_input_array, which shows how the network is called."
        ) from failure
    if failure:
        rank_zero_warn(f"Only the forward is analysed: training_step fails on a copy ({first_line(failure)}).")
    training = None if failure else Example((sample,), call=Step(trainer, network))
    whole_step = Example((sample,), call=Step(trainer, network, calls[-1].name if calls else None))

    model = scratch_copy(find_network(copy, network))
    receiver = None if entry is None else entry if is_within(entry, [network]) else network
    direct = partial(_call_submodule, (receiver or network).removeprefix(network).removeprefix("."))
    if given and not network:
        traced = timed = given
    elif given and (seen := arguments_of(copy, network, given)):
        traced = timed = seen
    else:
        small = [Example(calls[0].args, calls[0].kwargs)] if calls else []
        full = arguments_of(copy, calls[0].name, Example((batch,), call=Step(trainer, ""))) if calls else None
        if receiver != entry:  # the network is called from within the entry
            full = arguments_of(copy, network, Example((batch,), call=Step(trainer, "")))
            small = [full] if full else []
        options = [Example(*first_samples((call.args, call.kwargs, direct), 1)) for call in small]
        options += [dataclasses.replace(call, call=direct) for call in small]
        traced = next((example for example in options if _runs(model, example)), whole_step)
        timed = dataclasses.replace(full, call=direct) if full and traced is not whole_step else traced
    traced, timed = (dataclasses.replace(one, training=training, outside=outside) for one in (traced, timed))
    return Usage(traced, timed, receiver, whole_step.call if receiver is None else direct)


def _call_submodule(path: str, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return (named_modules(model)[path] if path else model)(*args, **kwargs)


def _runs(model: nn.Module, example: Example) -> bool:
    try:
        example.run(model)
    except Exception:  # the user's forward can raise anything
        return False
    return True


def _given_example(trainer: Trainer) -> Example | None:
    """`example_input_array`, read as Lightning's own summary reads it."""
    if (inputs := trainer.lightning_module.example_input_array) is None:
        return None
    inputs = transferred(trainer, inputs)
    if isinstance(inputs, dict):
        return Example((), inputs)
    return Example(tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,))


def first_samples(batch: Any, count: int) -> Any:
    size = next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)
    return tree_map_only(Tensor, lambda tensor: tensor[:count] if tensor.shape[:1] == (size,) else tensor, batch)


class _Reached(Exception):
    pass


def arguments_of(copy: nn.Module, name: str, outer: Example) -> Example | None:
    """What the submodule `name` is first called with while `outer` runs, or None if it never is."""
    seen: list[Example] = []

    def stop(_: nn.Module, args: Any, kwargs: Any) -> None:
        seen.append(Example(args, kwargs))
        raise _Reached

    with named_modules(copy)[name].register_forward_pre_hook(stop, with_kwargs=True, prepend=True):
        _runs(copy, outer)
    return seen[0] if seen else None


def _watch(copy: nn.Module, example: Example) -> tuple[_Flow, Any, Exception | None]:
    flow = _Flow(copy)
    args, kwargs = example.inputs_for(copy)
    with ExitStack() as hooks:
        for name, module in copy.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                enter = module.register_forward_pre_hook(partial(flow.enter, name), with_kwargs=True, prepend=True)
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(flow.leave, always_call=True))
        try:
            with sandbox(device_of(copy)), torch.enable_grad(), flow:
                return flow, example.call(copy, *args, **kwargs), None
        except Exception as error:  # the user's step can raise anything
            return flow, None, error


def _network_parameters(trainer: Trainer, copy: nn.Module, flow: _Flow, losses: Any) -> int:
    """Those that train, the frozen ones that feed them, and the frozen ones that follow them within one call."""
    held = {
        id(value) for optimizer in trainer.optimizers for group in optimizer.param_groups for value in group["params"]
    }
    pairs = zip(trainer.lightning_module.parameters(), copy.parameters())
    trained = flow.bits(twin for live, twin in pairs if id(live) in held and live.requires_grad)
    if reached := flow.bits(_leaves(losses)):
        trained &= reached | ~_union(own for own, _ in flow.uses)
    feeding = _union(sources for own, sources in flow.uses if own & trained)
    following = _union(own for own, sources in flow.uses if sources & trained)
    return trained | feeding | (following & _union(call.used for call in flow.calls if call.used & trained))


def _leaves(losses: Any) -> Iterator[Tensor]:
    pending, seen = [loss.grad_fn for loss in tensors_in(losses)], set()
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _outside(module: nn.Module, flow: _Flow, inside: int, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        if (own := flow.bits(child.parameters())) & inside:
            yield from _outside(child, flow, inside, f"{prefix}{name}.")
        elif own:
            yield prefix + name
