"""Applies masks to live tensors again and again, reusing the launch for as long as they are the same objects."""

from __future__ import annotations

import operator
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from prune_kit.compat.fsdp import is_sharded, local, local_rows
from prune_kit.ops import MaskApplier, apply_masks_


class _Prepared:
    def __init__(self, tensors: list[Tensor], masks: list[Tensor], held: list[Tensor]) -> None:
        self.tensors, self.masks, self.held_count = tensors, masks, len(held)
        own = set(map(id, held))
        self._chosen = [(tensor, mask) for tensor, mask in zip(tensors, masks) if id(tensor) in own]
        self._applier = None
        if self._chosen and not any(is_sharded(tensor) for tensor, _ in self._chosen):
            self._applier = MaskApplier(*zip(*self._chosen))

    def __call__(self) -> None:
        if self._applier:
            self._applier()
        else:
            apply_masks_([local(tensor) for tensor, _ in self._chosen], [local_rows(*pair) for pair in self._chosen])


class Zeroing:
    def __init__(self) -> None:
        self._prepared: WeakKeyDictionary[object, _Prepared] = WeakKeyDictionary()

    def __call__(self, tensors: list[Tensor], masks: list[Tensor], optimizer: Optimizer | None) -> None:
        """With an optimizer, only its own tensors: another's may be waiting for their backward, as in a GAN."""
        held = [weight for group in optimizer.param_groups for weight in group["params"]] if optimizer else tensors
        known = self._prepared.get(optimizer or self)
        if not (
            known
            and known.masks is masks
            and known.held_count == len(held)
            and all(map(operator.is_, tensors, known.tensors))
        ):
            known = self._prepared[optimizer or self] = _Prepared(tensors, masks, held)
        known()
