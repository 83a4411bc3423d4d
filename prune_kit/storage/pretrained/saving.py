"""What a pruned model's `save_pretrained` does. Pickled models name that function, so it stays here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from prune_kit.compat.huggingface import UNSAVED_KEYS, pretrained_models
from prune_kit.compat.patching import replaced
from prune_kit.model.naming import named_tensors
from prune_kit.storage.paths import PathLike
from prune_kit.storage.pretrained.record import refuse_plain_loading, write_record
from prune_kit.storage.state import saved_state
from prune_kit.surgery.plan import module_edits
from prune_kit.surgery.tensors import dense_shapes


def take_over_saving(model: nn.Module) -> None:
    """transformers has no hook for saving, so each of its models that is cut gets a method of its own."""
    for inner in pretrained_models(model).values():
        shapes = {name: tuple(tensor.shape) for name, tensor in named_tensors(inner).items()}
        if shapes != dense_shapes(inner) or module_edits(inner).edits:
            vars(inner)["save_pretrained"] = partial(save_pretrained, inner)


def save_pretrained(model: Any, save_directory: PathLike, *args: Any, **kwargs: Any) -> Any:
    """The class's own method, with a record of the cut, and a config that plain transformers refuses."""
    save = partial(type(model).save_pretrained, model, save_directory, *args)
    record = {key: value for key, value in saved_state(model).items() if key != "state_dict"}
    write_config = partial(_write_config, model.config, record, refuse_plain_loading)
    with replaced(model.config, save_pretrained=write_config), replaced(model, **{UNSAVED_KEYS: None}):
        # The original format joins, splits and permutes tensors by the config's sizes, which no longer hold.
        return save(**kwargs | {"save_original_format": False})


def _write_config(config: Any, record: Mapping[str, Any], then: Callable[[PathLike], None], folder: PathLike) -> None:
    """The model saves its config on the main process alone, before its weights and before any upload."""
    del config.save_pretrained  # all of a config's attributes are written
    write_record(record, folder)
    config.save_pretrained(folder)
    then(folder)
