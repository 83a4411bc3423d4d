"""Giving the live module and its averages the shapes that a pruner's state describes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from prune_kit.callbacks.averages import averages, renamed
from prune_kit.model.naming import named_modules, named_tensors
from prune_kit.surgery.edits import DENSE_ATTRIBUTES, SetAttribute
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.tensors import laid_out_like, replace_tensors


def cut_averages(trainer: Trainer, network: str, state: Mapping[str, Any]) -> None:
    for followed, copy in averages(trainer):
        Plan.from_state(state["cuts"]).renamed(partial(renamed, network=network, followed=followed)).apply(copy)


def widen(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Give a shrunk model the shapes it had before, by repeating its channels. Only the shapes mean anything."""
    tensors, modules = named_tensors(model), named_modules(model)
    wider = {}
    for name in state["cuts"]["kept"]:
        values = tensors[name].detach()
        for axis, size in enumerate(state["shapes"][name]):
            values = values.index_select(axis, torch.arange(size, device=values.device) % values.shape[axis])
        wider[name] = laid_out_like(tensors[name], values)
    groups = {}
    for name, count in state["cuts"]["groups"].items():
        groups[name] = (
            count * state["shapes"][f"{name}.weight".lstrip(".")][0] // len(modules[name].get_parameter("weight"))
        )
    replace_tensors(model, wider, groups)
    for edit in Plan.from_state(state["cuts"]).edits:
        if isinstance(edit, SetAttribute):
            own = vars(modules[edit.name])
            own[edit.attribute] = own[DENSE_ATTRIBUTES].pop(edit.attribute)


def fit_to_checkpoint(
    trainer: Trainer, network: str, now: Mapping[str, Any] | None, saved: Mapping[str, Any] | None
) -> None:
    """Resize before weights are loaded. `now` and `saved` are the pruner's states in memory and in the checkpoint."""
    model = named_modules(trainer.lightning_module)[network]
    if now and now["shrunk"]:
        widen(model, now)
    if not (saved and saved["shrunk"]):
        return
    shapes = {name: list(tensor.shape) for name, tensor in named_tensors(model).items()}
    # A module that has these cuts already, or is another architecture, is left for load_state_dict to judge.
    if shapes == saved["shapes"]:
        Plan.from_state(saved["cuts"]).apply(model)
        if trainer.state.fn == "fit":
            cut_averages(trainer, network, saved)
