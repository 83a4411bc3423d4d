"""A loss term that pulls the network's outputs towards those of the model as it was before pruning."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from prune_kit.callbacks.discovery import find_network
from prune_kit.callbacks.dry_run import copied
from prune_kit.compat.collectives import alone
from prune_kit.compat.lightning import forward_hooks
from prune_kit.compat.pytorch import BatchNorm
from prune_kit.model.copying import map_tensors
from prune_kit.model.example import Example
from prune_kit.model.padding import Padding
from prune_kit.tasks.answer import WHOLE, Answer
from prune_kit.tasks.inference import TaskOption
from prune_kit.tasks.objective import Objective


class Distillation:
    """The student is the submodule called `receiver`, which training_step calls.

    It is watched from the first step, before there is a teacher, because compiled code doesn't notice a later hook.
    """

    def __init__(self, module: LightningModule, receiver: str | None, task: TaskOption) -> None:
        if receiver is None:
            raise ValueError("distill needs a network that training_step calls through one module.")
        self._receiver, self._task = receiver, task
        self._objective: Objective | None = None
        self._tasks: Mapping[str, Any] | None = None
        self._is_agreed = False
        self._student = find_network(module, receiver)
        self.teacher: nn.Module | None = None
        self._inputs: list[tuple[Any, Any]] = []
        self._calls: list[tuple[Any, Any, Any]] = []

    def make_teacher(self, dense: nn.Module, saved: Mapping[str, Any] | None) -> None:
        """From a full-size copy of the LightningModule, with a checkpoint's `saved` state if there is one."""
        self.teacher = find_network(dense, self._receiver).eval().requires_grad_(False)
        if saved is not None:
            self.teacher.load_state_dict(saved["teacher"])
            self._tasks = saved.get("tasks")

    def state_dict(self) -> dict[str, Any]:
        if self.teacher is None:
            return {}
        return {"teacher": dict(self.teacher.state_dict()), "tasks": self._tasks}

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
    def loss(self, on_first_rank: Callable[[Callable[[], Any]], Any]) -> Tensor | float:
        """The distillation loss of the student's calls since the last backward pass. All ranks must ask for it."""
        total: Tensor | float = 0.0
        if (teacher := self.teacher) is None:
            return total
        calls = [(Example(args, kwargs), output) for args, kwargs, output in reversed(self._calls)]
        if not calls:
            rank_zero_warn(
                "distill has no effect: it saw no call of the network before this backward. If the network was "
                "compiled and trained before this run, call torch.compiler.reset() first."
            )
        if not self._is_agreed:  # each rank has its own batch, which may point to another task or another scale
            tasks = on_first_rank(lambda: self._infer(teacher, calls[0][0]) if calls else None)
            if tasks is None:
                return total
            self._tasks, self._is_agreed = tasks, True
        for call, output in calls:
            if (term := self._term(teacher, call, output)) is not None and term.requires_grad:
                total = total + term
        self._calls.clear()  # only now, since under manual optimisation a second forward is watched too
        if calls and not isinstance(total, Tensor):
            rank_zero_warn("distill has no effect: no output of the network passes a gradient back to its weights.")
        return total

    def _infer(self, teacher: nn.Module, call: Example) -> dict[str, Any]:
        return map_tensors(Tensor.cpu, self._objective_for(teacher, call).state_dict())

    def _objective_for(self, teacher: nn.Module, call: Example) -> Objective:
        if self._objective is None:
            with alone():  # the first rank builds it before the others do
                self._objective = Objective(teacher, [call], self._task, self._tasks)
        return self._objective

    def _term(self, teacher: nn.Module, call: Example, output: Any) -> Tensor | None:
        objective = self._objective_for(teacher, call)
        with torch.no_grad():
            args, kwargs = copied((call.args, call.kwargs))  # the student may need them unchanged
            wanted = objective.observed(call).call(teacher, *args, **kwargs)
        # Rows that top-k or NMS has picked pair up only if the student is made to pick the teacher's.
        if not objective.picks_rows:
            ours = Answer(output, call, padding := Padding(call, teacher))
            if ours.tensors and any(task.output == WHOLE for task in objective.tasks):
                # A head that runs only in training comes after the main one.
                ours = Answer(next(iter(ours.tensors.values())), call, padding)
            if (term := objective.loss(objective.read(ours), wanted, in_own_units=True)) is not None:
                return term
        # In training, a network may return only its losses, as a detector does. So it runs again, as the teacher did.
        with _answering(self._student), torch.compiler.set_stance("force_eager"):
            again = objective.observed(call, wanted).call(self._student, *call.args, **call.kwargs)
        return objective.loss(again, wanted, in_own_units=True)


@contextmanager
def _answering(model: nn.Module) -> Iterator[None]:
    """Eval mode, but norms that are training use the batch's statistics as they just did, and don't count it twice.

    This sets the flags itself, since a module's own `train` may change its weights.
    """
    with ExitStack() as undo:
        for module in model.modules():
            flag = "track_running_stats" if isinstance(module, BatchNorm) and module.training else "training"
            undo.callback(setattr, module, flag, getattr(module, flag))
            setattr(module, flag, False)
        yield
