"""Runs a model eagerly and hands each op to its rule."""

from __future__ import annotations

import dataclasses
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from prune_kit.graph.attributes import read_only_elsewhere
from prune_kit.graph.call import RULES, Call, Rule, channels_off, is_parameter, op_name
from prune_kit.graph.channels import Channels, Ids, Labels, Term
from prune_kit.graph.layer_rules import WEIGHTED_OPS
from prune_kit.graph.numbers import marked_numbers
from prune_kit.graph.opening import OpenMode
from prune_kit.graph.reasons import FILLS_EMBEDDING, NO_RULE, OUTPUT, RULE_FAILS, STORES
from prune_kit.graph.stated_widths import watching_stated_widths
from prune_kit.model.contents import is_bare
from prune_kit.model.copying import scratch_copy
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.naming import is_within
from prune_kit.model.nested import tensors_in

# These ops read a tensor's metadata, not its values. The trial shrink finds code that depends on a width read so.
DESCRIPTIONS = {"size", "dim", "ndimension", "numel", "nelement", "len", "stride", "element_size", "get_device", "hash"}
SIZED_OPS = {"view", "reshape", "unflatten", "expand"}
MEASURING_OPS = {"shape", "size"}
SCALING_OPS = {"mul", "rmul", "imul", "div", "truediv", "itruediv"}


class Step(NamedTuple):
    """A call through which a width can be written into the code: as a size, a factor or a comparison."""

    place: str
    before: tuple[torch.Size, Labels]
    after: tuple[torch.Size, Labels]
    numbers: list[float]


class Tracer(OpenMode):
    """Collects coupled channels and MACs over one or more runs of a model, which must be a copy.

    `outside` names submodules that run but are no part of the network, such as a teacher. Their MACs don't count.
    """

    def __init__(self, model: nn.Module, outside: Collection[str] = ()) -> None:
        super().__init__()
        self.model, self.outside = model, outside
        self.channels = Channels(dict(model.named_parameters()) | dict(model.named_buffers()))
        self.module_macs: Counter[str] = Counter()  # without those of its children
        self.uncounted: dict[str, str] = {}  # ops with weights but no known MACs, and a place where each runs
        self.steps: dict[tuple[str, int], Step] = {}  # by op, and how many calls of it came before
        self.measured: list[Ids] = []  # widths that the code has read
        self.calls: Counter[str] = Counter()
        self._modules = [""]
        self._counter: FlopCounterMode | None = None

    @property
    def macs(self) -> int:
        return self.channels.macs

    def run(self, forward: Callable[[nn.Module], Any], *, count_macs: bool) -> None:
        channels = self.channels
        self._counter, self._seen_flops = FlopCounterMode(display=False) if count_macs else None, 0
        with marked_numbers(self.model) as sources, self._tracking_modules(), self._counter or ExitStack(), self:
            channels.sources |= sources
            output = forward(self.model)
        # TorchScript calls no torch function, so only the counter sees a scripted child's work.
        scripted = [name for name, module in self.model.named_modules() if isinstance(module, torch.jit.ScriptModule)]
        if count_macs and not all(is_within(name, self.outside) for name in scripted):
            channels.macs += (self._flops() - self._seen_flops) // 2
        self._protect(plain_tensors(output), OUTPUT)
        # Heads may be cut in a returned object such as a key-value cache, since only the same model reads it again.
        channels.unless_heads += [
            (ids, OUTPUT) for held in tensors_in(output) for ids in channels.labels(held).values()
        ]
        modules, chunking = dict(self.model.named_modules()), {name for name, _ in channels.chunks}
        channels.unread_sources |= {
            source
            for source in sources
            if source.module in chunking and read_only_elsewhere(modules[source.module], source.attribute)
        }
        for name, module in modules.items():
            state = [value for value in vars(module).values() if not is_bare(value)]
            kept = (tensor for tensor in tensors_in(state, depth=2) if not self._is_weight(tensor))
            self._protect(kept, f"{name or 'the model'} {STORES}")

    def _is_weight(self, tensor: Tensor) -> bool:
        stored = self.channels.stored.get(tensor)
        return tensor in self.channels.names or (stored is not None and stored.name in self.channels.magnitudes)

    def _protect(self, tensors: Iterator[Tensor], reason: str) -> None:
        for tensor in tensors:
            for ids in self.channels.labels(tensor).values():
                self.channels.protect(ids, reason)

    @contextmanager
    def _tracking_modules(self) -> Iterator[None]:
        def enter(name: str, *_: Any) -> None:
            self._modules.append(name)

        def leave(*_: Any) -> None:
            self._modules.pop()

        with ExitStack() as hooks, watching_stated_widths(self.model, self.channels):
            for name, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), prepend=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def _flops(self) -> int:
        return self._counter.get_total_flops() if self._counter else 0

    def open(self, args: Any, kwargs: dict[str, Any]) -> Any:
        first = len(self.channels.heads)
        output = super().open(args, kwargs)
        if type(self.model.get_submodule(name := self._modules[-1])) is not nn.MultiheadAttention:
            for ids in self.channels.heads[first:]:
                self.channels.protect(ids, f"multi_head_attention_forward in {name or 'the model'} {FILLS_EMBEDDING}")
        return output

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = self._flops()
        output = func(*args, **kwargs)
        name, module, flops = op_name(func), self._modules[-1], self._flops() - before
        self._seen_flops += flops
        self.calls[name] += 1
        outputs = list(tensors_in(output))
        is_property = getattr(func, "__name__", "") == "__get__"
        if not outputs and (is_property or name in DESCRIPTIONS or name.startswith("is_")):
            if name in MEASURING_OPS and args[0] not in self.channels.names:
                side = args[0].shape, self.channels.labels(args[0])
                self.measured += side[1].values()
                if self._counter and side[1]:
                    self.steps[name, self.calls[name]] = Step(module or "the top-level forward", side, side, [])
            return output

        call = Call(self.channels, name, module, args, kwargs, output)
        # An op that changes a tensor's shape in place has lost the shape that its labels describe.
        reshaped_in_place = getattr(func, "__name__", "") in ("squeeze_", "unsqueeze_", "transpose_", "t_")
        rule = None if reshaped_in_place else RULES.get(name)
        _follow(call, rule)
        constant = all(tensor in self.channels.constants for tensor in call.inputs)
        for tensor in outputs:
            if constant and call.weight is None and name not in WEIGHTED_OPS:
                self.channels.constants[tensor] = True
            else:
                self.channels.constants.pop(tensor, None)
        if self._counter and not is_within(module, self.outside):
            self._count(call, flops // 2, has_rule=rule is not None)
            if name in SIZED_OPS | SCALING_OPS and outputs and call.inputs:  # torch.div takes plain numbers too
                sides = ((tensor.shape, self.channels.labels(tensor)) for tensor in (call.inputs[0], output))
                self.steps[name, self.calls[name]] = Step(call.place, next(sides), next(sides), numbers_in(args))
        return output

    def _count(self, call: Call, counted: int, *, has_rule: bool) -> None:
        for macs, weight, widths in call.macs or [(counted, None, [])]:
            self.channels.macs += macs
            self.module_macs[call.module] += macs
            if (weight := weight or call.weight) is not None:
                self.channels.weights[weight].macs += macs
            if widths:
                self.channels.terms.append(Term(macs, widths, weight))
        if call.macs or counted or (has_rule and call.weight is None):
            return
        has_weight = any(is_parameter(call, tensor) and sum(n > 1 for n in tensor.shape) > 1 for tensor in call.inputs)
        activations = [tensor for tensor in call.inputs if tensor.is_floating_point() and not call.is_constant(tensor)]
        if has_weight and any(tensor.numel() for tensor in activations):
            self.uncounted.setdefault(call.name, call.place)


def _follow(call: Call, rule: Rule | None) -> None:
    why = NO_RULE
    if rule:
        try:
            rule(call)
        except Exception as error:  # the op itself ran, so its arguments have a form that the rule doesn't know
            why = f"{RULE_FAILS} ({first_line(error)})"
        else:
            call.protect_unread(why)
            return
    for tensor in call.inputs:
        channels_off(call, tensor, range(tensor.ndim), why)
    call.emit({})


def numbers_in(args: Iterable[Any]) -> list[float]:
    return [float(value) for value in args if isinstance(value, int | float)]


def plain_tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in nested containers and dataclasses, but not those inside other objects."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from plain_tensors(part)
    elif dataclasses.is_dataclass(value):
        yield from plain_tensors([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def trace(model: nn.Module, example: Example) -> Tracer:
    """Trace a copy of `model` in eval mode."""
    tracer = Tracer(scratch_copy(model), example.outside)
    try:
        tracer.run(example.run, count_macs=True)
    except Exception as error:  # the user's forward can raise anything
        raise ValueError(f"The model does not run on the example input: {first_line(error)}") from error
    if tracer.uncounted:
        warnings.warn(
            f"The MACs leave out {', '.join(tracer.uncounted.values())}, whose cost is unknown. "
            "A rule from prune_kit.register_rule can give it with call.declare_macs.",
            stacklevel=2,
        )
    return tracer


def batch_size_of(example: Example) -> int:
    """The number of samples that an example's MACs are divided by, wherever they are shown."""
    inputs = [tensor for tensor in tensors_in((example.args, dict(example.kwargs))) if tensor.ndim > 1]
    return len(inputs[0]) if inputs else 1


def count_macs(model: nn.Module, example_inputs: Any, example_kwargs: Mapping[str, Any] | None = None) -> int:
    """Multiply-adds of one eval forward: those of convs, matrix products, attention and RNNs."""
    return trace(model, Example.of(example_inputs, example_kwargs)).macs
