"""Checks that a shrunk model computes what the masked one does."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prune_kit.compat.pytorch import Conv, tree_map_only
from prune_kit.graph.groups import Graph
from prune_kit.graph.picks import Picks
from prune_kit.graph.tracer import plain_tensors
from prune_kit.model.copying import device_of, scratch_copy
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.modes import enter_training, full_precision
from prune_kit.model.naming import is_within, named_modules, named_tensors
from prune_kit.model.nested import tensors_in
from prune_kit.surgery.masks import ChannelMasks
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.slicing import slicing

TOLERANCE = 1e-4
Mask = Callable[[Mapping[str, Tensor]], None]  # zeroes a model's tensors, given by name


class ShrinkError(RuntimeError):
    """Takes the fault and its remedy."""

    def __str__(self) -> str:
        return "The shrunk model would not equal the masked one: {}. Nothing was shrunk. {}".format(*self.args)


def shrink_fault(
    model: nn.Module, graph: Graph, keep: np.ndarray, example: Example, training: list[Example]
) -> str | None:
    """What goes wrong when all but the units in `keep` are removed from `model`, or None if nothing does."""
    mask = partial(ChannelMasks(graph).apply_once, keep=keep)
    return plan_fault(model, slicing(graph, keep, model), mask, example, training)


def plan_fault(model: nn.Module, plan: Plan, mask: Mask, example: Example, training: list[Example]) -> str | None:
    """How `model` under `plan` differs from `model` under `mask`, or None if it doesn't."""
    device, fault = device_of(model), None
    # Rounding (a top-k over near ties) is told from a real fault by a second, more exact run.
    settings = [(device, torch.float32), (device, torch.float64), (torch.device("cpu"), torch.float32)]
    noisy = varied(example)
    for where, dtype in dict.fromkeys(settings):
        for inputs in [noisy] if noisy is example else [noisy, example]:
            try:
                found = _fault(_copy_in(model, where, dtype), plan, mask, inputs, training)
                break
            except Exception:  # the unshrunk model itself cannot run that way
                continue
        else:
            continue
        if fault or not isinstance(found, Mismatch):
            return found
        fault = found
    return fault or _fault(scratch_copy(model), plan, mask, noisy, training)  # its code insists on a half dtype


def _copy_in(model: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    trial = scratch_copy(model).to(device)
    return trial.double() if dtype == torch.float64 else trial.float()  # `to` would make complex weights real


def varied(example: Example) -> Example:
    """Noise in the place of inputs that are all one value. Under zeros, a wrong model gives the right result."""
    generator = torch.Generator().manual_seed(0)

    def is_flat(tensor: Tensor) -> bool:
        if not tensor.is_floating_point() or not tensor.numel() or tensor.layout != torch.strided or tensor.is_nested:
            return False
        values = tensor.detach().flatten()
        return bool(values.isnan().any() or (values == (values[0] if len(values) > 1 else 0)).all())

    def vary(tensor: Tensor) -> Tensor:
        return torch.rand(tensor.shape, generator=generator).to(tensor) if is_flat(tensor) else tensor

    if not any(map(is_flat, tensors_in((example.args, example.kwargs)))):
        return example
    args, kwargs = tree_map_only(Tensor, vary, (example.args, dict(example.kwargs)))
    return replace(example, args=args, kwargs=kwargs)


def fill_zeros(tensors: Mapping[str, Tensor]) -> None:
    """Tensors that start at zero, such as biases and the last scale of a branch, hide faults that training reveals."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        learnt = isinstance(tensor, nn.Parameter) or name.endswith("running_mean")
        if learnt and tensor.is_floating_point() and tensor.numel() and not tensor.any():
            size = 0.1 / math.prod(tensor.shape[1:]) ** 0.5
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * size)


class Mismatch(str):
    """A fault in the values, which rounding might explain."""


def _fault(trial: nn.Module, plan: Plan, mask: Mask, example: Example, training: list[Example]) -> str | None:
    with full_precision(device_of(trial)):
        return _compare(trial, plan, mask, example, training)


def _compare(trial: nn.Module, plan: Plan, mask: Mask, example: Example, training: list[Example]) -> str | None:
    steps = [torch.finfo(weight.dtype).eps for weight in trial.parameters() if weight.is_floating_point()]
    tolerance = max(TOLERANCE, 4 * max(steps, default=0))
    fill_zeros(named_tensors(trial))
    mask(named_tensors(trial))
    masked = scratch_copy(trial)  # a forward may change a model's state, so each runs once
    # Rounding reorders tied scores, so the shrunk model takes the rows that the masked one picks.
    expected, expected_training = (
        _observe(masked, example, plan.idle, picks := Picks()),
        training_shapes(masked, training),
    )
    del masked
    modules, called = named_modules(trial), list[str]()
    for name in plan.removed:
        modules[name].register_forward_pre_hook(lambda *_, name=name: called.append(name))
    plan.apply(trial)
    try:
        actual = _observe(trial, example, plan.idle, Picks(picks))
        if training_shapes(trial, training) != expected_training:
            return "its outputs in training change shape"
    except Exception as error:  # the user's forward can raise anything
        return f"{_failing_module(trial, error)} no longer runs ({first_line(error)})"
    if called:  # masked, it changes no output, but it would come back with fresh weights from a file
        return f"{called[0]} still runs, through a reference that is no submodule, such as a plain list"
    if [name for name, _ in actual] != [name for name, _ in expected]:
        return Mismatch("it takes another path than the masked model")
    for (name, got), (_, wanted) in zip(actual, expected):
        if got.shape != wanted.shape:
            return Mismatch(f"{name} has shape {list(got.shape)} instead of {list(wanted.shape)}")
        if not (distance := relative_error(got, wanted)) <= tolerance:
            return Mismatch(f"{name} differs from the masked model's (relative error {distance:.1e})")
    return None


def _failing_module(model: nn.Module, error: Exception) -> str:
    names = {id(module): name for name, module in model.named_modules()}
    running = [names.get(id(frame.f_locals.get("self"))) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next(filter(None, reversed(running)), "it")


def _size(tensor: Tensor) -> Tensor:
    values = torch.cat([part.flatten() for part in tensor.unbind()]) if tensor.is_nested else tensor
    values = values.abs() if values.is_complex() else values
    pieces = (values.cpu() if values.is_mps else values).reshape(-1).split(2**24)
    return torch.stack([torch.linalg.vector_norm(piece, dtype=torch.float64) for piece in pieces]).norm()


def _observe(model: nn.Module, example: Example, idle: list[str], picks: Picks) -> list[tuple[str, Tensor]]:
    """The outputs, and the size of each layer's result, which shows faults that a weak branch would hide."""
    seen: list[tuple[str, Tensor]] = []

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            seen.append((f"the result of {name}", _size(output)))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, Conv | nn.Linear) and not is_within(name, idle):
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        output = picks.during(example).run(model)
    # Inside an object, such as a key-value cache, a tensor may lose heads. Those are zeros in the masked model.
    plain = set(map(id, plain_tensors(output)))
    results = [
        part if id(part) in plain or not part.is_floating_point() else _size(part) for part in tensors_in(output)
    ]
    return seen + [(f"output {place}", tensor) for place, tensor in enumerate(results)]


def training_shapes(model: nn.Module, examples: list[Example]) -> list[list[torch.Size]]:
    enter_training(model)
    return [[tensor.shape for tensor in plain_tensors(example.run(model))] for example in examples]


def relative_error(got: Tensor, wanted: Tensor) -> float:
    """The error is computed in pieces, since a language model's logits take gigabytes in float64."""
    errors = sizes = 0.0
    for pair in zip(*(tensor.cpu().to_dense().flatten().split(2**20) for tensor in (got, wanted))):
        ours, theirs = (piece.to(torch.complex128 if piece.is_complex() else torch.float64) for piece in pair)
        if not torch.equal(ours.isfinite(), finite := theirs.isfinite()):
            return math.inf
        errors += float((ours - theirs).where(finite, 0).norm()) ** 2
        sizes += float(theirs.where(finite, 0).norm()) ** 2
    return math.sqrt(errors / max(sizes, 1e-60))
