"""The weights in a folder from `save_pretrained`, under the keys of the model that is to take them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from prune_kit.compat.huggingface import in_own_format, pretrained_models
from prune_kit.model.naming import named_tensors
from prune_kit.storage.pretrained.rebuilding import has_changes
from prune_kit.storage.pretrained.record import PORTABLE
from prune_kit.surgery.modules import dense_keys
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.renumbering import with_gaps


def is_built_as_cut(model: nn.Module, contents: Mapping[str, Any]) -> bool:
    """Whether `model` comes from a portable folder's own config, and so needs nothing but the weights."""
    configs = [inner.config.to_dict() for inner in pretrained_models(model).values() if PORTABLE in contents]
    return any(has_changes(config, contents[PORTABLE]) for config in configs)


def under_own_keys(contents: Mapping[str, Any], plan: Plan, model: nn.Module) -> dict[str, Any]:
    state, closed = contents["state_dict"], plan.removed if PORTABLE in contents else []
    for inner in list(pretrained_models(model).values())[:1]:
        state = {with_gaps(key, closed): value for key, value in in_own_format(inner, state).items()}
        state = _with_ties(state, inner)
    return _with_ties(state, model)


def _with_ties(state: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Other libraries write a tied tensor under only one of its names."""
    tensors = named_tensors(model)
    by_id = {id(tensors[key]): value for key, value in state.items() if key in tensors}
    return {key: by_id[id(tensors[key])] for key in dense_keys(model) if id(tensors.get(key)) in by_id} | dict(state)
