"""Applying a Plan to a model that is being trained."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from prune_kit.model.naming import is_within, named_tensors
from prune_kit.storage.pretrained.saving import take_over_saving
from prune_kit.surgery.plan import Plan
from prune_kit.training.optimizers import forget_autograd_shapes, sliced_state


def edit_live_model(model: nn.Module, plan: Plan, optimizers: Sequence[Optimizer]) -> None:
    """Apply the plan to the model, and slice the optimizers' state along with its tensors."""
    tensors = named_tensors(model)
    states = [(optimizer, sliced_state(optimizer, tensors, plan)) for optimizer in optimizers]
    plan.apply(model)
    take_over_saving(model)
    for optimizer, state in states:
        optimizer.state.update(state)
    for name in (name for name in tensors if is_within(name, plan.removed)):
        tensors[name].grad = None  # an optimizer keeps its place for the tensor, and now passes it over
    forget_autograd_shapes(tensors[name] for name in plan.tensor_edits)  # last, since DDP's hooks go with them
