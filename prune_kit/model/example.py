"""The call that shows how a model is used."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.model.copying import device_of, map_tensors, scratch_copy
from prune_kit.model.errors import first_line
from prune_kit.model.modes import enter_training, sandbox


def _forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


@dataclass(frozen=True)
class Example:
    """`call(model, *args, **kwargs)` runs any copy of the model, on whatever device and dtype the copy has.

    `training` is a further call that only training makes. `outside` names submodules that may run but are no part
    of the network, such as a teacher: they stay whole and count for nothing. `shared` has the places and keywords
    of the inputs that serve all samples alike, such as a causal mask.
    """

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    call: Callable[..., Any] = _forward
    training: Example | None = None
    outside: tuple[str, ...] = ()
    shared: tuple[int | str, ...] = ()

    @classmethod
    def of(cls, inputs: Any, kwargs: Mapping[str, Any] | None = None) -> Example:
        """A tuple is spread over the arguments; anything else, a list or a dict too, is one argument."""
        if isinstance(inputs, Example):
            return inputs
        args = () if inputs is None else inputs if type(inputs) is tuple else (inputs,)
        return cls(args, dict(kwargs or {}))

    @classmethod
    def for_model(cls, model: nn.Module, inputs: Any, kwargs: Mapping[str, Any] | None = None) -> Example:
        """As `of`, but a dict or a tokenizer's output is spread over the keywords, unless `model` takes it whole."""
        whole = cls.of(inputs, kwargs)
        if not (isinstance(inputs, Mapping) and isinstance(model, nn.Module)):
            return whole
        trial = scratch_copy(model)
        try:
            spread = cls((), dict(**inputs, **(kwargs or {})))
            inspect.signature(trial.forward).bind(**spread.kwargs)
        except (TypeError, ValueError):
            return whole
        try:
            whole.run(trial)  # the names alone can't tell: forward(x) may read x["x"]
        except Exception:  # a forward that is given the wrong type can raise anything
            return spread
        return whole

    def inputs_for(self, model: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Fresh copies, since a model may write into its input."""
        device = device_of(model)
        dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)

        def convert(tensor: Tensor) -> Tensor:
            return tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

        return map_tensors(convert, (self.args, dict(self.kwargs)))

    def run(self, model: nn.Module) -> Any:
        args, kwargs = self.inputs_for(model)
        with sandbox(device_of(model)):
            return self.call(model, *args, **kwargs)


def training_calls(
    example: Example, model: nn.Module, run: Callable[[Example, nn.Module], Any] = Example.run
) -> tuple[list[Example], str | None]:
    """Switch `model`, a copy, to training mode. Returns the calls that run in that mode, or why none does."""
    enter_training(model)
    ran, failure = [], None
    for call in filter(None, (example, example.training)):
        try:
            run(call, model)
            ran.append(call)
        except Exception as error:  # a detector, for one, wants targets in training mode
            failure = first_line(error)
    return ran, None if ran else failure
