"""The user's own model, kept in step with a strategy's masks and edits."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prune_kit.compat.fsdp import local, local_rows, sharded_modules
from prune_kit.model.copying import device_of
from prune_kit.model.naming import named_tensors, tensor_slots
from prune_kit.model.rollback import Rollback
from prune_kit.ops.masking import apply_masks_
from prune_kit.planning.analysis import Analysis
from prune_kit.planning.scoring import LiveLayers, summed_layers
from prune_kit.planning.strategy import Strategy
from prune_kit.surgery.masks import rescale_magnitudes
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.tensors import DENSE_SHAPES, dense_shapes
from prune_kit.training.editing import edit_live_model
from prune_kit.training.optimizers import Attachments
from prune_kit.training.zeroing import Zeroing


class LiveModel:
    """`shapes` are those that the tensors have before this cut, and `dense_shapes` those before any cut."""

    def __init__(self, model: nn.Module, analysis: Analysis, strategy: Strategy, attachments: Attachments) -> None:
        self.analysis, self.strategy, self.sharded = analysis, strategy, bool(sharded_modules(model))
        self.shapes = {name: list(tensor.shape) for name, tensor in named_tensors(analysis.model).items()}
        self.dense_shapes = {name: list(shape) for name, shape in dense_shapes(analysis.model).items()}
        self.shrunk = False
        self.applied = Plan()
        """The edits that the model has had before any shrink."""
        self._summed = summed_layers(strategy, analysis.model, analysis.example.outside)
        self._attachments, self._zeroing = attachments, Zeroing()
        self.follow(model)

    def follow(self, model: nn.Module) -> None:
        """Go on with a model that has the same tensors in other modules."""
        self.model = self.analysis.model = model
        self.tensors = LiveLayers(model, self.strategy, self._summed)
        for name, (module, attribute) in tensor_slots(model).items():
            if name in self.dense_shapes and list(getattr(module, attribute).shape) != self.dense_shapes[name]:
                vars(module).setdefault(DENSE_SHAPES, {})[attribute] = tuple(self.dense_shapes[name])

    @torch.no_grad()
    def apply_masks(self, optimizer: Optimizer | None = None) -> None:
        if self.strategy.masked and not self.shrunk:
            tensors = self.tensors.masked()
            self._zeroing(tensors, self.strategy.masks(tensors[0].device), optimizer)

    @torch.no_grad()
    def mask(self, tensors: Mapping[str, Tensor]) -> None:
        """Apply the masks to tensors shaped like the model's, such as their running averages."""
        pairs = [(tensors[name], mask) for name, mask in self._named_masks() if name in tensors]
        apply_masks_([local(tensor) for tensor, _ in pairs], [local_rows(t, mask.to(t.device)) for t, mask in pairs])

    def mask_gradients(self) -> None:
        if not self.strategy.shrinks:
            weights = zip(self.strategy.masked, self.tensors.masked())
            self.mask({name: weight.grad for name, weight in weights if weight.grad is not None})

    def rescale_magnitudes(self) -> None:
        """Call this between a change of the masks and `apply_masks`, so that weight norm keeps the other weights."""
        if self.strategy.has_weight_norm and not self.shrunk:
            rescale_magnitudes(self.tensors.by_name(), self.strategy.layers, self._named_masks())

    def _named_masks(self) -> list[tuple[str, Tensor]]:
        return list(zip(self.strategy.masked, self.strategy.masks(device_of(self.model))))

    def apply_edits(self) -> None:
        """Make the edits that no mask can stand for, once the strategy has any."""
        if (plan := self.strategy.live_plan()).edits and not self.applied.edits:
            self._edit(plan)
            self.applied = plan

    def cut(self) -> None:
        """Remove what is masked, with no check."""
        self.apply_masks()
        self._edit(self.strategy.plan())
        self.shrunk = True

    def _edit(self, plan: Plan) -> None:
        edit_live_model(self.model, plan, self._attachments.optimizers)
        self.follow(self.model)

    def keep_structure(self, undo: Rollback) -> None:
        """Have `undo` take back `apply_edits` and `cut`, but for the zeros."""
        undo.keep_entries(vars(self))
        undo.keep_structure(self.model)
        for optimizer in self._attachments.optimizers:
            undo.keep_entries(optimizer.state)
