"""The inner results that a student can match at every position, which teach it far more than the outputs alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from prune_kit.graph.tape import SUMS, Value
from prune_kit.model.example import Example
from prune_kit.model.modes import sandbox
from prune_kit.model.naming import is_within, named_modules
from prune_kit.model.nested import tensors_in
from prune_kit.recovery.batches import Batches
from prune_kit.surgery.modules import Removed


def paired_features(batches: Batches, student: nn.Module) -> list[str]:
    """The modules that hold a residual sum, and the last before any pooling, where the student's shapes agree."""
    tape, runs = batches.tape, Counter(call.name for call in batches.tape.calls)
    calls = [call for call in tape.calls if call.name and runs[call.name] == 1 and _has_positions(call.result)]
    chosen = (
        [max(calls, key=lambda call: call.stop)] if calls and not any(map(_has_positions, tape.outputs[:1])) else []
    )
    for index, step in enumerate(tape.steps):
        if step.name in SUMS and len(step.reads) == 2:
            chosen += [call for call in calls if call.start <= index < call.stop][-1:]
    modules = named_modules(student)
    names = [call.name for call in chosen if not is_within(call.name, batches.outside)]
    names = [name for name in dict.fromkeys(names) if name in modules and not isinstance(modules[name], Removed)]
    probe = batches.probes(1, 2)[0]
    with sandbox(batches.device):
        ours, theirs = (with_features(model, probe, names)[1] for model in (student, batches.reference))
    return [name for name in names if name in ours and name in theirs and ours[name].shape == theirs[name].shape]


def _has_positions(value: Value | None) -> bool:
    return value is not None and sum(size > 1 for size in value.shape[1:]) > 1


def with_features(model: nn.Module, call: Example, names: Sequence[str]) -> tuple[Any, dict[str, Tensor]]:
    """The model's output, and the first result of each named module."""
    seen: dict[str, Tensor] = {}

    def record(name: str, _: nn.Module, __: Any, output: Any) -> None:
        seen[name] = next(tensors_in(output)).clone()  # the forward may go on in place

    args, kwargs = call.inputs_for(model)
    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(record, name)))
        return call.call(model, *args, **kwargs), seen
