"""Keeping an optimizer in step with masks and cuts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import wraps
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from prune_kit.compat.patching import replaced, runs_step_hooks
from prune_kit.compat.pytorch import tree_leaves, tree_map_only
from prune_kit.surgery.plan import Plan


class Attachment:
    """Calls `on_gradients` when a step's gradients are complete, and `on_update` whenever the weights have moved."""

    def __init__(
        self, optimizer: Optimizer, on_gradients: Callable[[Optimizer], None], on_update: Callable[[Optimizer], None]
    ) -> None:
        self._on_gradients, self._on_update = on_gradients, on_update
        self._hooks = ExitStack()
        if runs_step_hooks(optimizer):
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
        else:  # hooks on the optimizer inside it would miss what a wrapper does to the weights afterwards
            self._hooks.enter_context(replaced(optimizer, step=self._hooked(optimizer)))
        for inner in filter(runs_step_hooks, list(nested(optimizer))[1:]):  # SAM's own steps go straight to it
            self._hooks.enter_context(inner.register_step_post_hook(self._after_step))

    def remove(self) -> None:
        self._hooks.close()

    def _hooked(self, optimizer: Optimizer) -> Callable[..., Any]:
        @wraps(step := optimizer.step)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self._before_step(optimizer, args, kwargs) or (args, kwargs)
            result = step(*args[1:], **kwargs)
            self._after_step(optimizer)
            return result

        return MethodType(hooked, optimizer)  # an LR scheduler expects a method

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._on_gradients(optimizer)
            return None
        calls = 0

        def watched() -> Any:
            nonlocal calls
            calls += 1
            if calls > 1:  # L-BFGS and SAM move the weights between forwards
                self._on_update(optimizer)
            loss = closure()
            if calls == 1:
                self._on_gradients(optimizer)
            return loss

        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": watched})

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._on_update(optimizer)


class Attachments:
    """One `Attachment` for each optimizer that is still alive."""

    def __init__(self) -> None:
        self._attached: WeakKeyDictionary[Optimizer, Attachment] = WeakKeyDictionary()

    def attach(
        self, optimizer: Optimizer, on_gradients: Callable[[Optimizer], None], on_update: Callable[[Optimizer], None]
    ) -> Attachment:
        if (optimizer := unwrapped(optimizer)) in self._attached:
            self._attached[optimizer].remove()
        self._attached[optimizer] = Attachment(optimizer, on_gradients, on_update)
        return self._attached[optimizer]

    @property
    def optimizers(self) -> list[Optimizer]:
        """With those that they wrap."""
        return [optimizer for outer in self._attached for optimizer in nested(outer)]


def unwrapped(optimizer: Any) -> Optimizer:
    """The optimizer inside Lightning's or Fabric's wrapper, which only passes its steps on."""
    while type(optimizer).__name__.startswith(("Lightning", "Fabric")) and (inner := _inside(optimizer)):
        optimizer = inner[0]
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer; got a {type(optimizer).__name__}.")
    return optimizer


def _inside(optimizer: Any) -> list[Optimizer]:
    held = [value for name, value in getattr(optimizer, "__dict__", {}).items() if name != "state"]
    return [value for value in tree_leaves(held) if isinstance(value, Optimizer)]


def nested(optimizer: Optimizer) -> Iterator[Optimizer]:
    """An optimizer and all that it wraps, as Lookahead and ZeroRedundancyOptimizer do. Each has state of its own."""
    yield optimizer
    for inner in _inside(optimizer):
        yield from nested(inner)


def check_sliceable(optimizer: Optimizer) -> None:
    """Refuse an optimizer whose state can't be found by parameter."""
    for each in nested(optimizer):
        _check_kind(each)
        weights = [weight for group in each.param_groups for weight in group["params"]]
        known = set(map(id, [*weights, *tree_leaves(list(getattr(each, "state", {}).values()))]))
        for name, held in vars(each).items():
            if any(isinstance(one, Tensor) and one.numel() > 1 and id(one) not in known for one in tree_leaves(held)):
                raise ValueError(
                    f"{type(optimizer).__name__} keeps tensors in `{name}`, outside its state, so its model can't "
                    "shrink during training."
                )


def _check_kind(optimizer: Optimizer) -> None:
    if isinstance(optimizer, LBFGS):
        raise ValueError("LBFGS keeps one history for all parameters, so its model can't shrink during training.")


def sliced_state(optimizer: Optimizer, tensors: Mapping[str, Tensor], plan: Plan) -> dict[Tensor, Any]:
    """New state for each parameter that is about to be cut. The optimizer itself is not changed."""
    _check_kind(optimizer)
    result = {}
    for name in plan.tensor_edits:
        parameter = tensors[name]

        def cut(value: Tensor, name: str = name, shape: tuple[int, ...] = parameter.shape) -> Tensor:
            if value.numel() == 1:
                return value
            if value.ndim != len(shape) or any(size not in (1, full) for size, full in zip(value.shape, shape)):
                raise ValueError(
                    f"{type(optimizer).__name__} keeps state of shape {list(value.shape)} for {name} of shape "
                    f"{list(shape)}, which can't be sliced with it. Nothing was shrunk."
                )
            return plan.edited(name, value)

        if parameter in optimizer.state:
            result[parameter] = tree_map_only(Tensor, cut, optimizer.state[parameter])
    return result


def forget_autograd_shapes(tensors: Iterable[Tensor]) -> None:
    """A parameter's gradient node keeps its old shape for as long as DDP or a stored loss holds on to it.

    PyTorch makes a new node only after a change of dtype.
    """
    for tensor in tensors:
        if tensor.requires_grad:
            values = tensor.data
            tensor.data = values.new_empty(0, dtype=torch.half if values.dtype == torch.float else torch.float)
            tensor.data = values
