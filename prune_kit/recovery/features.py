"""The inner results that a student can match at every position, which teach it far more than the outputs alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prune_kit.calibration.batches import Batches
from prune_kit.graph.tape import SUMS, ModuleCall, Value
from prune_kit.model.example import Example
from prune_kit.model.modes import sandbox
from prune_kit.model.naming import is_within, named_modules, named_tensors
from prune_kit.model.nested import tensors_in
from prune_kit.model.padding import Padding
from prune_kit.surgery.edits import Slice
from prune_kit.surgery.modules import Removed
from prune_kit.surgery.plan import Plan
from prune_kit.tasks.classification import Classification

FEATURE_WEIGHT, POSITION_WEIGHT = 5.0, 0.3


class Features:
    """The results of the modules that hold a residual sum, and of the last module before any pooling.

    `narrowing` is what has made the student's layers thinner than the teacher's.
    """

    def __init__(self, batches: Batches, student: nn.Module, narrowing: Plan) -> None:
        self._batches, self._narrowing = batches, narrowing
        modules = named_modules(student)
        calls, last = _candidates(batches)
        calls = [one for one in calls if one.name in modules and not isinstance(modules[one.name], Removed)]
        self.names: Collection[str] = [call.name for call in calls]
        with sandbox(batches.device):
            probe = batches.objective.observed(batches.first)
            ours, theirs = (self.run(model, probe)[1] for model in (student, batches.reference))
        calls = [call for call in calls if call.name in ours and call.name in theirs]
        self._paired = {
            call.name: kept for call in calls if (kept := self._kept(call, ours[call.name], theirs[call.name]))
        }
        self._head = (
            _pooled_head(batches, last, student, ours)
            if last and last in calls and last.name not in self._paired
            else None
        )
        self.names = {*self._paired, *(self._head[:1] if self._head else ())}

    def _kept(self, call: ModuleCall, ours: Tensor, theirs: Tensor) -> tuple[int, Tensor | None] | None:
        """The axis of the channels, and those that the student has kept. None if the two results don't pair up."""
        if ours.shape == theirs.shape:
            return 0, None
        axes = [axis for axis in range(ours.ndim) if ours.shape[axis] != theirs.shape[axis : axis + 1].numel()]
        if ours.ndim != theirs.ndim or len(axes) > 1:
            return None
        # The layer that last wrote to these channels has lost the same ones.
        tensors = named_tensors(self._batches.reference)
        for name in (name for step in reversed(self._batches.tape.steps[: call.stop]) for name in step.stored):
            for edit in self._narrowing.tensor_edits.get(name, ()):
                for axis, kept in edit.kept.items() if isinstance(edit, Slice) else ():
                    if (len(kept), tensors[name].shape[axis]) == (ours.shape[axes[0]], theirs.shape[axes[0]]):
                        return axes[0], kept.to(theirs.device)
        return None

    def run(self, model: nn.Module, call: Example) -> tuple[Any, dict[str, Tensor]]:
        """The call's result, and the first result of each of the modules."""
        seen: dict[str, Tensor] = {}

        def record(name: str, _: nn.Module, __: Any, output: Any) -> None:
            seen[name] = next(tensors_in(output)).clone()  # the forward may go on in place

        args, kwargs = call.inputs_for(model)
        with ExitStack() as hooks:
            for name in self.names:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(record, name)))
            return call.call(model, *args, **kwargs), seen

    def losses(self, ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], padding: Padding) -> Iterator[Tensor]:
        for name, (axis, kept) in self._paired.items():
            if name not in ours or name not in theirs:
                continue
            pair = ours[name], theirs[name] if kept is None else _selected(theirs[name], axis, kept)
            if pair[0].shape == pair[1].shape and pair[0].numel():
                one, wanted = (_real_rows(values, padding) for values in pair)
                error = _SquaredDistance.apply(one, wanted)
                yield FEATURE_WEIGHT / len(self._paired) * error / wanted.var().float().clamp_min(1e-12)
        if self._head:
            name, task, our_head, their_head = self._head
            maps = F.interpolate(theirs[name], ours[name].shape[2:], mode="bilinear"), ours[name]
            wanted, logits = (
                F.linear(values.movedim(1, -1), *head).flatten(0, 2).float()
                for values, head in zip(maps, (their_head, our_head))
            )
            yield POSITION_WEIGHT * task.loss(logits, wanted)


def _selected(values: Tensor, axis: int, kept: Tensor) -> Tensor:
    """An `index_select` that keeps channels last. A GPU subtracts tensors of different layouts several times slower."""
    place = -1 if values.stride(axis) == 1 else axis
    return values.movedim(axis, place).index_select(place, kept).movedim(place, axis)


def _real_rows(values: Tensor, padding: Padding) -> Tensor:
    if values.ndim != 3:
        return values
    has_steps_last = padding.mask(values.shape[:2]) is None and padding.mask(values.shape[::2]) is not None
    return padding.without(values.mT if has_steps_last else values)


def _candidates(batches: Batches) -> tuple[list[ModuleCall], ModuleCall | None]:
    tape, runs = batches.tape, Counter(call.name for call in batches.tape.calls)
    calls = [call for call in tape.calls if call.name and runs[call.name] == 1 and _has_positions(call.result)]
    calls = [call for call in calls if not is_within(call.name, batches.outside)]
    is_pooled = calls and not any(map(_has_positions, tape.outputs[:1])) and not batches.objective.picks_rows
    last = max(calls, key=lambda call: call.stop) if is_pooled else None
    chosen = {last.name: last} if last else {}
    for index, step in enumerate(tape.steps):
        if step.name in SUMS and len(step.reads) == 2:
            chosen |= {call.name: call for call in [call for call in calls if call.start <= index < call.stop][-1:]}
    return list(chosen.values()), last


def _has_positions(value: Value | None) -> bool:
    return value is not None and sum(size > 1 for size in value.shape[1:]) > 1


def _pooled_head(
    batches: Batches, last: ModuleCall | None, student: nn.Module, ours: Mapping[str, Tensor]
) -> tuple[str, Classification, list[Tensor], list[Tensor]] | None:
    """Where one linear layer classifies a pooled map, it can classify each position. That outlasts a resize."""
    task = next(iter(batches.objective.tasks), None)
    if last is None or ours[last.name].ndim != 4 or not isinstance(task, Classification):
        return None
    steps = [step for step in batches.tape.steps[last.stop :] if step.stored]
    if len(steps) != 1 or steps[0].name != "linear":
        return None
    heads = [[named_tensors(model)[name] for name in steps[0].stored] for model in (student, batches.reference)]
    return (last.name, task, heads[0], heads[1]) if heads[0][0].shape[1] == ours[last.name].shape[1] else None


class _SquaredDistance(torch.autograd.Function):
    """The mean squared error in the tensors' own precision. Autocast's keeps float32 copies of the largest tensors."""

    @staticmethod
    def forward(context: Any, ours: Tensor, theirs: Tensor) -> Tensor:
        context.save_for_backward(errors := ours - theirs)
        with torch.autocast(ours.device.type, enabled=False):
            return torch.linalg.vector_norm(errors, dtype=torch.float32).square() / errors.numel()

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        (errors,) = context.saved_tensors
        return errors * (2 * slope / errors.numel()), None
