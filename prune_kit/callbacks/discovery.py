"""Learns from dry training steps how the network is called, and which modules are no part of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from prune_kit.callbacks.dry_run import Moment, Step, copied, transferred
from prune_kit.callbacks.flow import Flow, union, watch
from prune_kit.model.copying import map_tensors, plain_copy, scratch_copy
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.modes import enter_training
from prune_kit.model.naming import is_within, named_modules, named_tensors, nearest
from prune_kit.model.nested import tensors_in


@dataclass(frozen=True)
class Usage:
    """`traced` is a small example to analyse, and `timed` one of a real size.

    `call` runs the network on the arguments that the submodule called `receiver` gets in training. Where training
    enters the network in several places, `receiver` is None, and `call` takes the whole batch.
    training_step runs the network at `moment`. `twins` gives, for each untrained copy of it, the module copied.
    """

    traced: Example
    timed: Example
    receiver: str | None
    call: Callable[..., Any]
    moment: Moment
    twins: dict[str, str]


def find_network(module: nn.Module, name: str) -> nn.Module:
    modules = named_modules(module)
    if name not in modules:
        raise ValueError(f"module={name!r} is no submodule. Nearest: {nearest(name, set(modules) - {''})}.")
    return modules[name]


def discover(trainer: Trainer, network: str, batch: Any, index: int, twins: Mapping[str, str]) -> Usage | None:
    """None if training_step skips this batch. `twins` are those that an earlier part of the run found."""
    copy, batch = plain_copy(trainer.lightning_module), copied(batch)
    enter_training(copy)
    now = Moment(trainer.current_epoch, trainer.global_step, index)
    # Two samples show as much as the whole batch does, unless the step insists on its size.
    for sample in (first_samples(batch, 2), batch):
        flow = watch(copy, Example((sample,), call=Step(trainer, "", [now])))
        if (failure := flow.failure) is None:
            break
    if not (failure or flow.used):
        return None
    given = _given_example(trainer)
    if failure:
        flows = {now: watch(copy, given) if given else flow}
        flows[now].reached = 0
    else:
        flows = _over_the_run(trainer, copy, sample, now, flow)
    moments, flow = list(flows), next(iter(flows.values()))
    inside = _network_parameters(trainer, copy, list(flows.values()))
    if network:
        inside |= 0 if inside & flow.bits(find_network(copy, network).parameters()) else -1
        inside &= flow.bits(find_network(copy, network).parameters())
    twins = _twins(copy, flow, inside & union(each.used for each in flows.values())) | dict(twins)
    inside &= ~union(flow.bits(find_network(copy, name).parameters()) for name in twins)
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
    training = None if failure else Example((sample,), call=Step(trainer, network, moments))
    whole_step = Example((sample,), call=Step(trainer, network, moments[:1], calls[-1].name if calls else None))

    model = scratch_copy(find_network(copy, network))
    receiver = None if entry is None else entry if is_within(entry, [network]) else network
    direct = partial(_call_submodule, (receiver or network).removeprefix(network).removeprefix("."))
    if given and not network:
        traced = timed = given
    elif given and (seen := arguments_of(copy, network, given)):
        traced = timed = seen
    else:
        small = [Example(calls[0].args, calls[0].kwargs)] if calls else []
        full = (
            arguments_of(copy, calls[0].name, Example((batch,), call=Step(trainer, "", moments[:1]))) if calls else None
        )
        if receiver != entry:  # the network is called from within the entry
            full = arguments_of(copy, network, Example((batch,), call=Step(trainer, "", moments[:1])))
            small = [full] if full else []
        options = [Example(*first_samples((call.args, call.kwargs), 1)) for call in small]
        options = [dataclasses.replace(call, call=direct) for call in options + small]
        traced = next((example for example in options if _runs(model, example)), whole_step)
        timed = dataclasses.replace(full, call=direct) if full and traced is not whole_step else traced
    traced, timed = (dataclasses.replace(one, training=training, outside=outside) for one in (traced, timed))
    return Usage(traced, timed, receiver, whole_step.call if receiver is None else direct, moments[0], twins)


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
    return map_tensors(lambda tensor: tensor[:count] if tensor.shape[:1] == (size,) else tensor, batch)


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


def _over_the_run(trainer: Trainer, copy: nn.Module, sample: Any, now: Moment, flow: Flow) -> dict[Moment, Flow]:
    """The first step that runs the network, and those that run more of it, such as a head that joins later."""
    steps = trainer.estimated_stepping_batches
    last_step = int(steps) - 1 if steps < math.inf else 0
    last = Moment(max((trainer.max_epochs or 0) - 1, now.epoch), max(last_step, now.step), now.batch_index)
    flows: dict[Moment, Flow] = {}
    unused = flow.bits(copy.parameters())
    unreached = flow.bits(weight for weight in copy.parameters() if weight.requires_grad)
    for moment in dict.fromkeys([Moment(0, 0, 0), Moment(0, 1, 1), now, last]):
        seen = flow if moment == now else watch(copy, Example((sample,), call=Step(trainer, "", [moment])))
        if not seen.failure and (seen.used & unused or seen.reached & unreached):
            flows[moment], unused, unreached = seen, unused & ~seen.used, unreached & ~seen.reached
        if not (unused or unreached):
            break
    return flows


def _network_parameters(trainer: Trainer, copy: nn.Module, flows: Sequence[Flow]) -> int:
    """Those that train, the frozen ones that feed them, and the frozen ones that follow them within one call."""
    held = {
        id(value) for optimizer in trainer.optimizers for group in optimizer.param_groups for value in group["params"]
    }
    pairs = zip(trainer.lightning_module.parameters(), copy.parameters())
    trained = flows[0].bits(twin for live, twin in pairs if id(live) in held and live.requires_grad)
    if reached := union(flow.reached for flow in flows):
        trained &= reached | ~union(flow.used for flow in flows)
    uses = [use for flow in flows for use in flow.uses]
    feeding = union(sources for own, sources in uses if own & trained)
    following = union(own for own, sources in uses if sources & trained)
    called = union(call.used for flow in flows for call in flow.calls if call.used & trained)
    return trained | feeding | (following & called)


def _twins(copy: nn.Module, flow: Flow, active: int) -> dict[str, str]:
    """Modules with none of the `active` parameters, built like one that has most of them: teachers and averages."""

    def size(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters() if flow.bits([weight]) & active)

    def shapes(module: nn.Module) -> dict[str, Any]:
        return {name: tensor.shape for name, tensor in named_tensors(module).items()}

    modules = named_modules(copy)
    sizes = {name: size(module) for name, module in modules.items()}
    originals = [name for name in modules if sizes[name] > sizes[""] / 2]
    twins: dict[str, str] = {}
    for name, module in modules.items():
        for original in () if sizes[name] or is_within(name, twins) else originals:
            if type(module) is type(modules[original]) and shapes(module) == shapes(modules[original]):
                twins[name] = original
    return twins


def _outside(module: nn.Module, flow: Flow, inside: int, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        if (own := flow.bits(child.parameters())) & inside:
            yield from _outside(child, flow, inside, f"{prefix}{name}.")
        elif own:
            yield prefix + name
