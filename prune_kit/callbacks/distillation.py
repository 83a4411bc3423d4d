"""A loss term that pulls the network's outputs towards those of the model as it was before pruning."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from prune_kit.callbacks.discovery import find_network
from prune_kit.callbacks.dry_run import copied
from prune_kit.compat.lightning import forward_hooks
from prune_kit.model.example import Example
from prune_kit.model.padding import Padding
from prune_kit.tasks.answer import WHOLE, Answer
from prune_kit.tasks.inference import TaskOption
from prune_kit.tasks.objective import Objective, padded_attention


class Distillation:
    """The student is the submodule called `receiver`, which training_step calls.

    It is watched from the first step, before there is a teacher, because compiled code doesn't notice a later hook.
    """

    def __init__(self, module: LightningModule, receiver: str | None, task: TaskOption) -> None:
        if receiver is None:
            raise ValueError("distill needs a network that training_step calls through one module.")
        self._receiver, self._task = receiver, task
        self._objective: Objective | None = None
        self._saved_tasks: Mapping[str, Any] | None = None
        self._student = find_network(module, receiver)
        self.teacher: nn.Module | None = None
        self._inputs: list[tuple[Any, Any]] = []
        self._calls: list[tuple[Any, Any, Any]] = []

    def make_teacher(self, dense: nn.Module, saved: Mapping[str, Any] | None) -> None:
        """From a full-size copy of the LightningModule, with a checkpoint's `saved` state if there is one."""
        self.teacher = find_network(dense, self._receiver).eval().requires_grad_(False)
        if saved is not None:
            self.teacher.load_state_dict(saved["teacher"])
            self._saved_tasks = saved.get("tasks")

    def state_dict(self) -> dict[str, Any]:
        if self.teacher is None:
            return {}
        tasks = self._objective.state_dict() if self._objective else self._saved_tasks
        return {"teacher": dict(self.teacher.state_dict()), "tasks": tasks}

    def watching(self) -> AbstractContextManager[None]:
        """Hook the student's calls for one training step only, so that no copy of the model inherits the hook."""
        self._inputs.clear()
        self._calls.clear()
        return forward_hooks(self._student, self._enter, self._leave)

    def _enter(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        # Ahead of a resize, which the teacher goes without, and of any write to the inputs. A copy can't be compiled.
        self._inputs.append((args, kwargs) if torch.compiler.is_compiling() else copied((args, kwargs)))

    def _leave(self, _: nn.Module, __: Any, output: Any) -> None:
        self._calls.append((*self._inputs.pop(), output))

    @torch.compiler.disable
    def loss(self) -> Tensor | float:
        """The distillation loss of the student's calls since the last backward pass."""
        total: Tensor | float = 0.0
        if self.teacher is None:
            return total
        if not self._calls:
            rank_zero_warn(
                "distill has no effect: it saw no call of the network before this backward. If the network was "
                "compiled and trained before this run, call torch.compiler.reset() first."
            )
            return total
        while self._calls:
            args, kwargs, output = self._calls.pop()
            if (term := self._term(self.teacher, Example(args, kwargs), output)) is not None and term.requires_grad:
                total = total + term
        if not isinstance(total, Tensor):
            rank_zero_warn("distill has no effect: no output in training has a counterpart of its shape in eval mode.")
        return total

    def _term(self, teacher: nn.Module, call: Example, output: Any) -> Tensor | None:
        self._objective = objective = self._objective or Objective(teacher, [call], self._task, self._saved_tasks)
        padding = Padding(call, teacher)
        with torch.no_grad(), padded_attention():
            wanted = Answer(teacher(*call.args, **call.kwargs), call, padding)
        ours = Answer(output, call, padding)
        if WHOLE in wanted.tensors and ours.tensors:  # a head that runs only in training comes after the main one
            ours = Answer(next(iter(ours.tensors.values())), call, padding)
        return objective.loss(objective.read(ours), objective.read(wanted), in_own_units=True)
