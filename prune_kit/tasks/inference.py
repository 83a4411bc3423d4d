"""Gives each output its task: the one that the user names, or the one that the evidence points to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from prune_kit.graph.tape import Tape
from prune_kit.model.naming import named_tensors, nearest
from prune_kit.tasks.answer import Answer, real_outputs, worth_keeping
from prune_kit.tasks.custom import Custom, LossFunction
from prune_kit.tasks.evidence import Evidence
from prune_kit.tasks.task import TASKS, Task

TaskOption = str | LossFunction | Mapping[Any, str | LossFunction] | None


def check_task(option: TaskOption) -> None:
    for one in option.values() if isinstance(option, Mapping) else [option] * (option is not None):
        if not callable(one) and not (isinstance(one, str) and one in TASKS):
            raise ValueError(
                f"task must be one of {', '.join(map(repr, sorted(TASKS)))}, a function from the pruned and the dense "
                f"outputs to a loss, or a dict of those by output name; got {one!r}."
            )


def gather_evidence(model: nn.Module, answers: Sequence[Answer]) -> dict[str, Evidence]:
    call, names = answers[0].call, list[str]()

    def outputs(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        named = real_outputs(call.call(model, *args, **kwargs))
        names.extend(named)
        return list(named.values())

    tape = Tape(model, replace(call, call=outputs))
    values, shapes = dict(zip(names, tape.outputs)), {name: one.shape for name, one in named_tensors(model).items()}
    return {name: Evidence(name, answers, tape, values, shapes) for name in answers[0].tensors}


def assign_tasks(evidence: Mapping[str, Evidence], option: TaskOption) -> list[Task]:
    """They follow the order of the outputs."""
    if not evidence:
        return []
    names = [name for name in worth_keeping(next(iter(evidence.values())).answers[0]) if not _is_cache(evidence[name])]
    found = _given(evidence, names, option)
    for kind in sorted(TASKS.values(), key=lambda kind: kind.order):
        for name in names:
            if not any(name in task.claims for task in found) and (reason := kind.reason_for(evidence[name])):
                found.append(kind(evidence[name]))
                found[-1].reason = reason
    return sorted(found, key=lambda task: list(evidence).index(task.output))


def _is_cache(evidence: Evidence) -> bool:
    """Keys and values that are returned in a plain tuple have no name to go by, but an attention reads them."""
    value, steps = evidence.values.get(evidence.name), evidence.tape.steps
    readers = (
        [steps[index].name for index in evidence.tape.readers.get(value, ()) if index < len(steps)] if value else []
    )
    return evidence.first.ndim == 4 and "scaled_dot_product_attention" in readers


def _given(evidence: Mapping[str, Evidence], names: Sequence[str], option: TaskOption) -> list[Task]:
    """One task for a model with several outputs is for those that can mean it. The others' are inferred."""
    if option is None or not names:
        return []
    if isinstance(option, Mapping):
        for name in map(str, option):
            if name not in evidence:
                raise ValueError(
                    f"task names the output {name!r}, which the model lacks. Nearest: {nearest(name, evidence)}."
                )
        return [_built(evidence[str(name)], one, whole=False) for name, one in option.items()]
    if callable(option):
        return [_built(evidence[names[0]], option, whole=True)]
    tasks, errors = list[Task](), []
    for name in names:
        try:
            if not any(name in task.claims for task in tasks):
                tasks.append(_built(evidence[name], option, whole=False))
        except ValueError as error:
            errors.append(error)
    if not tasks:
        raise errors[0]
    return tasks


def _built(evidence: Evidence, option: str | LossFunction, *, whole: bool) -> Task:
    try:
        return Custom(evidence, option, whole=whole) if callable(option) else TASKS[option](evidence)
    except ValueError as error:
        what = "The function given as task" if callable(option) else f"task={option!r}"
        raise ValueError(
            f"{what} {error}. The output {evidence.name!r} has shape {list(evidence.first.shape)}."
        ) from None
