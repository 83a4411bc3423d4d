"""All of one model's tasks together: the one loss that scoring, planning and recovery lower."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prune_kit.graph.picks import Picks
from prune_kit.model.copying import map_tensors
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.model.padding import Padding
from prune_kit.model.samples import samples_in
from prune_kit.tasks.answer import Answer, worth_keeping
from prune_kit.tasks.augmentation import Augmentation
from prune_kit.tasks.inference import TaskOption, assign_tasks, gather_evidence
from prune_kit.tasks.raw_scores import RawScores, scoring_layers
from prune_kit.tasks.task import Task

# The evidence is from this many samples, or from fewer if their outputs already have this many values.
ENOUGH_SAMPLES, ENOUGH_VALUES = 128, 2**20


class Reading(NamedTuple):
    """What each task reads in one call's outputs, or None if its output is missing, and the rows that were picked."""

    values: list[Any]
    picks: Picks | None = None

    def detached(self) -> Reading:
        return self._replace(values=map_tensors(Tensor.detach, self.values))


class Objective:
    """Finds the tasks from what the dense `model`, which must be ours to run, does on the first of `calls`.

    With the `saved` state of an earlier one, it has that one's loss, unless `option` now names other tasks.
    """

    def __init__(
        self,
        model: nn.Module,
        calls: Iterable[Example],
        option: TaskOption = None,
        saved: Mapping[str, Any] | None = None,
    ) -> None:
        evidence = gather_evidence(model, _first_answers(model, calls))
        saved = {name: state for name, state in (saved or {}).items() if name in evidence}
        if saved and (option is None or isinstance(option, Mapping)):
            given = {str(name): one for name, one in (option or {}).items()}
            option = {name: state["task"] for name, state in saved.items()} | given
        self.tasks = assign_tasks(evidence, option)
        for task in self.tasks:
            if task.output in saved and saved[task.output]["task"] == task.name:
                task.load_state_dict(saved[task.output])
        self.picks_rows = any(evidence[task.output].is_picked for task in self.tasks)
        self._scoring_layers = scoring_layers(evidence[self.tasks[0].output].tape) if self.picks_rows else set()

    def state_dict(self) -> dict[str, Any]:
        return {task.output: {"task": task.name, **task.state_dict()} for task in self.tasks if task.name}

    @property
    def augmentation(self) -> Augmentation:
        """The mildest that any task asks for."""
        return min((task.augmentation for task in self.tasks), key=lambda kind: kind.value, default=Augmentation.FLIPS)

    def observed(self, call: Example, leader: Reading | None = None) -> Example:
        """The same call, but it returns a `Reading`. With a `leader`, the model picks the rows that the leader did."""

        def run(model: nn.Module, /, *args: Any, **kwargs: Any) -> Reading:
            picks = RawScores(model, self._scoring_layers, leader and leader.picks) if self.picks_rows else None
            with picks or ExitStack(), padded_attention():
                output = call.call(model, *args, **kwargs)
            reading = self.read(Answer(output, call, Padding(call, model), picks.found if picks else {}))
            if picks:
                picks.forget_scores()
            return reading._replace(picks=picks)

        return replace(call, call=run)

    def read(self, answer: Answer) -> Reading:
        with _without_autocast(answer.output):
            return Reading([task.read(answer) if task.output in answer.tensors else None for task in self.tasks])

    def pairs(self, ours: Reading, wanted: Reading) -> Iterator[tuple[Task, Any, Any]]:
        for task, one, other in zip(self.tasks, ours.values, wanted.values):
            if one is not None and other is not None and task.pair_up(one, other):
                yield task, one, other

    def loss(self, ours: Reading, wanted: Reading, *, in_own_units: bool = False) -> Tensor | None:
        """None if no outputs pair up. To be added to a training loss, it must be `in_own_units`."""
        with _without_autocast(ours.values):
            terms = [task.loss(*pair) * (task.unit if in_own_units else 1) for task, *pair in self.pairs(ours, wanted)]
        return torch.stack(terms).sum() if terms else None

    def probe(self, reading: Reading, generator: torch.Generator) -> Tensor | None:
        """See `Task.probe`. None if the outputs have no gradient."""
        terms = [task.probe(one, other, generator) for task, one, other in self.pairs(reading, reading.detached())]
        total = torch.stack(terms).sum() if terms else None
        return total if total is not None and total.requires_grad else None

    def classes_given(self, reading: Reading) -> Tensor | None:
        """For the first task that has classes, which of them the model gave to some sample."""
        found = (task.classes_given(value) for task, value, _ in self.pairs(reading, reading))
        return next((given for given in found if given is not None), None)


def _without_autocast(values: Any) -> torch.autocast:
    return torch.autocast(next(tensors_in(values), torch.empty(0)).device.type, enabled=False)


@contextmanager
def padded_attention() -> Iterator[None]:
    """PyTorch's fast path packs a padded batch into nested tensors, which have no shape to compare by."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _first_answers(model: nn.Module, calls: Iterable[Example]) -> list[Answer]:
    answers, samples, values = [], 0, 0
    for call in calls:
        with padded_attention():
            answers.append(answer := Answer(call.run(model), call, Padding(call, model)))
        samples += samples_in(call)
        values += sum(answer.tensors[name].numel() for name in worth_keeping(answer))
        if samples >= ENOUGH_SAMPLES or values >= ENOUGH_VALUES:
            break
    return answers
