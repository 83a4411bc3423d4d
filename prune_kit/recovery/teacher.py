"""The loss of a student on one batch, against the dense model."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from prune_kit.calibration.batches import Batches
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.model.padding import Padding
from prune_kit.recovery.features import Features
from prune_kit.tasks.classification import Classification
from prune_kit.tasks.objective import Reading

# The task's loss attends to the likely classes, and lets a model forget those that the data lacks. So its weight falls
# with this power of the fraction that the data has, and a squared error, which counts all classes alike, takes over.
FADING = 4


class Teacher:
    """Its answers to batches that come again unchanged are kept, as far as the budget's memory goes."""

    def __init__(self, batches: Batches, features: Features) -> None:
        self._batches, self._features = batches, features
        self._answers: dict[int, tuple[Reading, dict[str, Tensor]]] = {}
        self._room = batches.budget.output_bytes // 2
        device, self._unseen = batches.device, batches.unseen_classes
        self.is_mixed = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

    def loss(self, student: nn.Module, call: Example, number: int | None) -> Tensor | None:
        """`number` names a batch that may come again. None if there is nothing to learn from this one."""
        objective, device = self._batches.objective, self._batches.device.type
        # Inside another autocast block, the cache would hold on to the first step's weights.
        with torch.autocast(device, torch.bfloat16, enabled=self.is_mixed, cache_enabled=False):
            wanted, wanted_features = self._answer(call, number)
            with torch.enable_grad():
                ours, features = self._features.run(student, objective.observed(call, wanted))
                terms = list(self._features.losses(features, wanted_features, Padding(call, student)))
        with torch.enable_grad():
            for task, *pair in objective.pairs(ours, wanted):
                unseen = self._unseen * isinstance(task, Classification)
                terms.append((1 - unseen) ** FADING * task.loss(*pair))
                terms += [unseen * task.squared_error(*pair)] if unseen else []
            total = torch.stack(terms).sum() if terms else None
        return total if total is not None and total.requires_grad else None

    def _answer(self, call: Example, number: int | None) -> tuple[Reading, dict[str, Tensor]]:
        if number in self._answers:
            return self._answers[number]
        with torch.no_grad():
            answer = self._features.run(self._batches.reference, self._batches.objective.observed(call))
        if number is not None and (size := sum(tensor.nbytes for tensor in tensors_in(answer))) <= self._room:
            self._answers[number], self._room = answer, self._room - size
        return answer
