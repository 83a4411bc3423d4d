"""What a pruned model's `save_pretrained` does. Pickled models name that function, so it stays here."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn

from prune_kit.compat.huggingface import UNSAVED_KEYS, pretrained_models
from prune_kit.compat.patching import replaced
from prune_kit.model.naming import named_tensors
from prune_kit.storage.paths import PathLike
from prune_kit.storage.pretrained.rebuilding import Changes, changed_config, difference, skeleton
from prune_kit.storage.pretrained.record import PORTABLE, refuse_plain_loading, write_record
from prune_kit.storage.state import saved_state
from prune_kit.surgery.edits import CONFIG_CHANGES, SetAttribute
from prune_kit.surgery.plan import module_edits
from prune_kit.surgery.renumbering import removed_in, without_gaps
from prune_kit.surgery.tensors import dense_shapes


def take_over_saving(model: nn.Module) -> None:
    """transformers has no hook for saving, so each of its models that is cut gets a method of its own."""
    for inner in pretrained_models(model).values():
        shapes = {name: tuple(tensor.shape) for name, tensor in named_tensors(inner).items()}
        if shapes != dense_shapes(inner) or module_edits(inner).edits:
            vars(inner)["save_pretrained"] = _Method(inner)


class _Method:
    """`save_pretrained`, bound to one model."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return save_pretrained(self.model, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Method:
        return _Method(copy.deepcopy(self.model, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """The pickle of a model that has only lost channels and heads opens without prune_kit."""
        is_plain = all(isinstance(edit, SetAttribute) for edit in module_edits(self.model).edits)
        return partial, (type(self.model).save_pretrained if is_plain else save_pretrained, self.model)


def save_pretrained(model: Any, save_directory: PathLike, *args: Any, **kwargs: Any) -> Any:
    """The class's own method, with a record of the cut, and a config that either describes it or is refused."""
    save = partial(type(model).save_pretrained, model, save_directory, *args)
    record = {key: value for key, value in saved_state(model).items() if key != "state_dict"}
    if (changes := _config_changes(model)) is None:
        with _saving_also(model.config, record), replaced(model, **{UNSAVED_KEYS: None}):
            # The original format joins, splits and permutes tensors by the config's sizes, which no longer hold.
            return save(**kwargs | {"save_original_format": False})
    config, removed = changed_config(model.config, changes), removed_in(model)
    state = model.state_dict() if kwargs.get("state_dict") is None else kwargs["state_dict"]
    with _saving_also(config, record | {PORTABLE: changes}), replaced(model, config=config):
        return save(**kwargs | {"state_dict": {without_gaps(key, removed): value for key, value in state.items()}})


def _config_changes(model: Any) -> Changes | None:
    """Those that a portable cut has proven, unless the model has been cut again in another way."""
    changes, edits = vars(model).get(CONFIG_CHANGES), module_edits(model)
    if not changes or any(edit.effect and edit.name not in edits.removed for edit in edits.module_edits):
        return None
    return None if difference(model, skeleton(model, changes)) else changes


def _saving_also(config: Any, record: Mapping[str, Any]) -> AbstractContextManager[None]:
    """The model saves its config on the main process alone, before its weights and before any upload."""

    def save_config(folder: PathLike) -> None:
        del config.save_pretrained  # all of a config's attributes are written
        write_record(record, folder)
        config.save_pretrained(folder)
        if PORTABLE not in record:
            refuse_plain_loading(folder)

    return replaced(config, save_pretrained=save_config)
