"""The part of a page that gives the task's metric, and sets the dense and the pruned model's answers side by side."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from html import escape
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.budget import REPORT
from prune_kit.calibration.judge import Judge
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.model.padding import Padding
from prune_kit.model.samples import is_image_list
from prune_kit.reporting import markup, views
from prune_kit.tasks.answer import Answer
from prune_kit.tasks.drift import describe_drift, describe_tasks
from prune_kit.tasks.objective import padded_attention
from prune_kit.tasks.task import Task
from prune_kit.tasks.view import View, numbers

_PLACES = (0, 0.1, 0.5, 0.9)  # of the samples that are shown, from the worst to the best


class Words(NamedTuple):
    """What the numbers stand for: a class's name, if it has one, and the text of some token ids."""

    class_name: Callable[[int], str | None] = lambda _: None
    text: Callable[[Sequence[int]], str] | None = None


def metric_table(drift: Mapping[str, Any]) -> str:
    rows = [
        (one["name"], one["task"], metric, f"{value:.4f}" + f" ± {one['margin']:.2g}" * (metric == one["metric"]))
        for one in drift["outputs"]
        for metric, value in one["metrics"].items()
    ]
    header = "Output", "Task", "Metric", f"Against the dense model, on {drift['samples']} samples"
    return markup.table(header, rows)


@torch.no_grad()
def task_metric(batches: Batches, pruned: nn.Module) -> list[str]:
    if (drift := Judge(batches).drift(scratch_copy(pruned).float())) is None:
        return []
    text = " ".join([*describe_tasks(asdict(drift)), describe_drift(asdict(drift))])
    return ["<h2>What the cut cost</h2>", f"<p>{escape(text)}</p>", metric_table(asdict(drift))]


@torch.no_grad()
def side_by_side(batches: Batches, pruned: nn.Module, words: Words) -> list[str]:
    """HTML with both models' answers to a few samples.

    It is empty if the model can't run on one sample at a time, or if its outputs can't be compared.
    """
    if not (batches.divisible and batches.objective.tasks):
        return []
    samples = _Samples(batches, scratch_copy(pruned).float(), words)
    order = sorted(range(len(samples.calls)), key=samples.loss, reverse=True)
    ranks = sorted({round(fraction * (len(order) - 1)) for fraction in _PLACES})
    places = {order[rank]: f"Number {rank + 1} from the worst" if rank else "The worst" for rank in ranks}
    where = "held-out" if batches.held_out else "calibration"
    return [
        "<h2>Answers side by side</h2>",
        f"<p>The {len(order)} {where} samples are ranked by the task's loss between the two models.</p>",
        '<table class="answers"><tr><th>Sample</th><th>Dense</th><th>Pruned</th></tr>',
        *(row for place, label in places.items() for row in samples.rows(place, label)),
        "</table>",
    ]


class _Samples:
    def __init__(self, batches: Batches, pruned: nn.Module, words: Words) -> None:
        self.calls = batches.some(batches.judging, batches.budget.samples(REPORT), 1)
        self._objective, self._models, self._words = batches.objective, (batches.reference, pruned), words
        self._directions = cache(self._all_directions)

    def loss(self, place: int) -> float:
        objective, call, (dense, pruned) = self._objective, self.calls[place], self._models
        wanted = objective.observed(call).run(dense)
        loss = objective.loss(objective.observed(call, wanted).run(pruned), wanted)
        return math.inf if loss is None or loss.isnan() else float(loss)

    def rows(self, place: int, label: str) -> Iterator[str]:
        call, tasks = self.calls[place], self._objective.tasks
        for task in tasks:
            dense, pruned = (self._view(task, call, model) for model in self._models)
            if dense.vector is None:
                cells = [views.cell(view, _image_in(call), dense) for view in (dense, pruned)]
            else:
                cells = [self._nearest(task, model, place) for model in self._models]
            heading = label + f": {task.output}" * (len(tasks) > 1)
            yield f'<tr><th colspan="3">{escape(heading)}</th></tr>'
            yield "<tr>" + "".join(f"<td>{cell}</td>" for cell in (self._input(call), *cells)) + "</tr>"

    def _view(self, task: Task, call: Example, model: nn.Module) -> View:
        with padded_attention():
            answer = Answer(call.run(model), call, Padding(call, model))
        if task.output not in answer.tensors:
            return View(lines=["No such output"])
        return task.view(answer, lambda number: self._words.class_name(number) or f"class {number}")

    def _input(self, call: Example) -> str:
        if (image := _image_in(call)) is not None:
            return views.cell(View(picture=image))
        values = next(tensors_in((call.args, call.kwargs)))
        if self._words.text and not values.is_floating_point():
            ids = Padding(call, self._models[0]).without(values[..., None])
            return views.cell(View(lines=[self._words.text(ids.flatten().tolist())]))
        return views.cell(numbers(values))

    def _all_directions(self, task: Task, model: nn.Module) -> Tensor:
        vectors: list[Any] = list(map(partial(self._view, task, model=model), self.calls))
        return F.normalize(torch.stack([view.vector for view in vectors]))

    def _nearest(self, task: Task, model: nn.Module, place: int) -> str:
        directions, dense = (self._directions(task, one) for one in (model, self._models[0]))
        cosines = directions @ directions[place]
        cosines[place] = -math.inf
        own = [f"Cosine with the dense vector: {directions[place] @ dense[place]:.3f}"] * (model is self._models[1])
        if len(cosines) < 2:
            return views.cell(View(lines=own))
        nearest = f"<p>Its nearest other sample, at a cosine of {cosines.max():.2f}:</p>"
        return nearest + self._input(self.calls[int(cosines.argmax())]) + "".join(f"<p>{line}</p>" for line in own)


def _image_in(call: Example) -> Tensor | None:
    """The one sample's picture, from a batch or a list."""
    for tensor in tensors_in((call.args, call.kwargs)):
        image = tensor[0] if tensor.ndim == 4 else tensor
        is_picture = tensor.ndim == 4 or any(map(is_image_list, (*call.args, *call.kwargs.values())))
        if is_picture and image.ndim == 3 and min(image.shape[1:]) > 1:
            return image[:3] if len(image) in (3, 4) else image[:1]
    return None
