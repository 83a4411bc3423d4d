"""Runs a model eagerly and hands each op to its rule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from prune_kit.graph.call import RULES, Call, op_name
from prune_kit.graph.channels import Channels
from prune_kit.graph.layer_rules import WEIGHTED_OPS
from prune_kit.model.copying import scratch_copy
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.naming import is_within
from prune_kit.model.nested import tensors_in

# These read a tensor's description, not its values. A width that leaks through them is found by the rehearsal.
DESCRIPTIONS = {"size", "dim", "ndimension", "numel", "nelement", "len", "stride", "element_size", "get_device", "hash"}


class Tracer(TorchFunctionMode):
    """Collects coupled channels and MACs over one or more runs of a model that is ours to change.

    `outside` names submodules that run but are no part of the network, such as a teacher: they cost nothing.
    """

    def __init__(self, model: nn.Module, outside: Collection[str] = ()) -> None:
        super().__init__()
        self.model, self.outside = model, outside
        self.channels = Channels(dict(model.named_parameters()) | dict(model.named_buffers()))
        self.macs = 0
        self._modules = [""]
        self._counter: FlopCounterMode | None = None

    def run(self, forward: Callable[[nn.Module], Any], *, count_macs: bool) -> None:
        self._counter = FlopCounterMode(display=False) if count_macs else None
        with self._tracking_modules(), self._counter or ExitStack(), self:
            output = forward(self.model)
        self._protect(tensors_in(output), "they are an output of the model")
        for name, module in self.model.named_modules():
            stored = (tensor for tensor in tensors_in(vars(module), depth=2) if tensor not in self.channels.names)
            self._protect(stored, f"{name or 'the model'} stores them in an attribute, for code that was not traced")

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

        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), prepend=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def _flops(self) -> int:
        return self._counter.get_total_flops() if self._counter else 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        before = self._flops()
        output = func(*args, **kwargs)
        name, module = op_name(func), self._modules[-1]
        outputs = list(tensors_in(output))
        is_property = getattr(func, "__name__", "") == "__get__"
        if not outputs and (is_property or name in DESCRIPTIONS or name.startswith("is_")):
            return output

        call = Call(self.channels, name, module, args, kwargs, output)
        # An op that changes a tensor's shape in place has lost the shape that its labels describe.
        reshaped_in_place = getattr(func, "__name__", "") in ("squeeze_", "unsqueeze_", "transpose_", "t_")
        rule = None if reshaped_in_place else RULES.get(name)
        if rule:
            rule(call)
        call.protect_unread("uses them in a way that no rule covers")
        if not rule:
            call.emit({})
        constant = all(tensor in self.channels.constants for tensor in call.inputs)
        for tensor in outputs:
            if constant and call.weight is None and name not in WEIGHTED_OPS:
                self.channels.constants[tensor] = True
            else:
                self.channels.constants.pop(tensor, None)
        if self._counter and not is_within(module, self.outside):
            macs = (self._flops() - before) // 2 if call.macs is None else call.macs
            self.macs += macs
            if call.weight is not None:
                self.channels.weights[call.weight].macs += macs
        return output


def trace(model: nn.Module, example: Example) -> Tracer:
    """Trace a copy of `model` in eval mode."""
    tracer = Tracer(scratch_copy(model), example.outside)
    try:
        tracer.run(example.run, count_macs=True)
    except Exception as error:  # the user's forward can raise anything
        raise ValueError(f"The model does not run on the example input: {first_line(error)}") from error
    return tracer


def count_macs(model: nn.Module, example_inputs: Any, example_kwargs: Mapping[str, Any] | None = None) -> int:
    """Multiply-adds of one eval forward: half of what PyTorch's FLOP counter reports."""
    return trace(model, Example.of(example_inputs, example_kwargs)).macs
