"""Calibration data as batches to fit on, and others that are held out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from prune_kit.calibration.budget import GRAMS, JUDGING, READ, REPORT, Budget, Cost
from prune_kit.calibration.gram import Gram
from prune_kit.calibration.reading import Reader
from prune_kit.compat.heap import release_free_memory
from prune_kit.graph.tape import Tape
from prune_kit.model.copying import device_of
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.modes import full_precision
from prune_kit.model.nested import tensors_in
from prune_kit.model.padding import Padding, parameter_names
from prune_kit.model.samples import (
    are_alike,
    bytes_in,
    is_image_list,
    joined,
    mapped,
    picked,
    pieces,
    rows_of,
    samples_in,
)
from prune_kit.tasks.answer import Answer, worth_keeping
from prune_kit.tasks.inference import TaskOption
from prune_kit.tasks.objective import Objective, padded_attention

HELD_OUT_EVERY, HELD_OUT_RUN = 8, 16
Result = TypeVar("Result")


class Batches:
    """`reference` is a float32 scratch copy of the model before this event.

    Where the model treats samples one by one, they are shuffled, and batched anew at a size that suits the device.
    """

    def __init__(
        self,
        source: Iterable[Any],
        example: Example,
        reference: nn.Module,
        task: TaskOption = None,
        effort: str = "normal",
    ) -> None:
        self.reference, self.device, self.outside = reference.float(), device_of(reference), example.outside
        self.grams: dict[str, Gram] = {}  # filled by moments.py
        self.budget = Budget.of(effort, self.device)
        has_room = self.device.type == "cuda" and torch.cuda.mem_get_info(self.device)[0] >= self.budget.memory
        self.reader = Reader(source, example, parameter_names(reference), self.device if has_room else "cpu")
        most_samples, most_bytes = self.budget.samples(READ), self.budget.data_bytes
        calls = self.reader.sample(most_samples, most_bytes)
        with full_precision(self.device):
            more = calls[1:4] if samples_in(calls[0]) < 4 else []
            start = joined([calls[0], *(call for call in more if are_alike(calls[0], call))])
            self.divisible = _treats_samples_alone(self.reference, start)
            is_too_large = any(samples_in(call) > most_samples or bytes_in(call) > most_bytes for call in calls)
            if is_too_large and self.divisible and self.reader.split_batches():
                calls = self.reader.sample(most_samples, most_bytes)
            self.first = rows_of(start, slice(2)) if self.divisible else calls[0]
            with blaming_the_batch():
                self.tape = Tape(self.reference, self.first)
                self.budget = replace(self.budget, cost=Cost.of(self.reference, self.first, self.tape))
            self.fitted, self.held_out = self._divided(calls)
            self.samples = sum(map(samples_in, self.fitted))
            self.objective = self.retrying(lambda: self._find_tasks(task))

    def _divided(self, calls: list[Example]) -> tuple[list[Example], list[Example]]:
        """This empties `calls`, so that the data is never held more than twice."""
        most, counts = self.budget.samples(REPORT), list(map(samples_in, calls))
        if not self.divisible:
            held = _held_out(len(calls), 1, max(most // counts[0], 1)).tolist()
            return [call for call, out in zip(calls, held) if not out], [call for call, out in zip(calls, held) if out]
        release_free_memory()  # each batch that was read and copied has left a gap
        marks = _held_out(sum(counts), min(max(sum(counts) // 32, 1), HELD_OUT_RUN), most).split(counts)
        groups, generator = _grouped(calls), torch.Generator().manual_seed(0)
        parts: tuple[list[Example], list[Example]] = [], []
        members = [[calls[index] for index in group] for group in groups]
        calls.clear()
        for group, own in zip(groups, members):
            is_held = torch.cat([marks[index] for index in group])
            # Both parts are shuffled, since a step may take only the first few.
            rows = torch.randperm(len(is_held), generator=generator)
            for part, chosen in zip(parts, (rows[~is_held[rows]], rows[is_held[rows]])):
                part += picked(own, [some for some in chosen.split(self.budget.batch_size) if len(some)])
            own.clear()
        if len(groups) > 1:
            for part in parts:
                part[:] = [part[index] for index in torch.randperm(len(part), generator=generator).tolist()]
        return parts

    def _find_tasks(self, task: TaskOption) -> Objective:
        calls = self.some(self.fitted, self.budget.samples(JUDGING), 16)
        return Objective(self.reference, _blaming(calls), task)

    def retrying(self, work: Callable[[], Result]) -> Result:
        """If the GPU runs out of memory, `work` begins again on smaller batches."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.budget.largest_batch == 1:
                    raise
            self.budget = self.budget.halved()
            self.grams.clear()
            self.reader.device = "cpu"
            for part in (self.fitted, self.held_out):
                part[:] = [mapped(call, Tensor.cpu) for call in self.some(part, math.inf)]

    @cached_property
    def unseen_classes(self) -> float:
        """The fraction of a classifier's classes that it gives to none of the samples. 0 for other models."""
        given: Tensor | None = None
        for call in self.some(self.fitted, self.budget.samples(GRAMS)):
            with full_precision(self.device), blaming_the_batch():
                classes = self.objective.classes_given(self.objective.observed(call).run(self.reference))
            if classes is None:
                return 0.0
            given = given | classes if given is not None and given.shape == classes.shape else classes
            if given.all():
                break
        return 0.0 if given is None else 1 - float(given.float().mean())

    @property
    def judging(self) -> list[Example]:
        """The held-out batches. With too little data to spare any, those that are fitted on."""
        return self.held_out or self.fitted

    def some(self, calls: list[Example], samples: float, batch_size: int | None = None) -> list[Example]:
        """The first `samples` of `calls`, in batches of at most `batch_size`, as far as they can be divided."""
        chosen, size = [], min(batch_size or self.budget.batch_size, self.budget.batch_size)
        for call in calls:
            if self.divisible and samples_in(call) > samples:
                call = rows_of(call, slice(int(samples)))
            chosen += pieces(call, size) if self.divisible and samples_in(call) > size else [call]
            if (samples := samples - samples_in(call)) < 1:
                break
        return chosen


@contextmanager
def blaming_the_batch() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the user's forward can raise anything
        raise ValueError(f"The model does not run on a calibration batch: {first_line(error)}") from error


def _blaming(calls: list[Example]) -> list[Example]:
    return [replace(call, call=blaming_the_batch()(call.call)) for call in calls]


def _treats_samples_alone(model: nn.Module, call: Example) -> bool:
    """Not so where the first axis is time, or the nodes of a graph, or where the output is a loss."""
    if any(map(is_image_list, (*call.args, *call.kwargs.values()))):
        return True

    def outputs(rows: slice) -> list[Tensor]:
        part = rows_of(call, rows)
        with padded_attention():
            answer = Answer(part.run(model), part, Padding(part, model))
        return [answer.tensors[name] for name in worth_keeping(answer) or answer.tensors]

    count = min(samples_in(call), 4)
    try:
        return count > 1 and all(
            len(every) == count and _is_near(every[count // 2 :], some)
            for every, some in zip(outputs(slice(count)), outputs(slice(count // 2, count)), strict=True)
        )
    except Exception:  # the user's forward can raise anything
        return False


def _is_near(one: Tensor, other: Tensor) -> bool:
    one, other = (values.float().nan_to_num(0, 0, 0) for values in (one, other))
    return one.shape == other.shape and bool((one - other).norm() <= 1e-3 * other.norm())


def _grouped(calls: list[Example]) -> list[list[int]]:
    """The places of the calls that can be joined, such as sentences that were padded to one length."""
    by_shapes: dict[Any, list[list[int]]] = defaultdict(list)
    for index, call in enumerate(calls):
        inputs = [value for value in (*call.args, *call.kwargs.values()) if not is_image_list(value)]
        groups = by_shapes[tuple(tensor.shape[1:] for tensor in tensors_in(inputs))]
        if groups and are_alike(calls[groups[-1][0]], call):
            groups[-1].append(index)
        else:
            groups.append([index])
    return [group for groups in by_shapes.values() for group in groups]


def _held_out(count: int, run: int, most: int) -> Tensor:
    """Runs of neighbours, spread evenly. In sorted data they are then of classes that the fit has not seen."""
    every = max(HELD_OUT_EVERY, math.ceil(count / most))
    held = torch.arange(count) // run % every == every - 1
    held[-1] |= count > 1 and not held.any()
    return held
