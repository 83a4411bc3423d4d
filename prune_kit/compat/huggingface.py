"""Names in transformers that are not part of its documented interface. tests/storage checks them."""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

# In config.json, this names the file of weights. `from_pretrained` refuses any other text there, and quotes it.
WEIGHTS_FIELD = "transformers_weights"
# `save_pretrained` leaves these tensors out, since the constructor makes them. It can't once they have been cut.
UNSAVED_KEYS = "_keys_to_ignore_on_save"


def pretrained_models(model: nn.Module) -> dict[str, Any]:
    """The Hugging Face models inside `model`, by name, outermost first."""
    library = sys.modules.get("transformers.modeling_utils")
    return {
        name: module
        for name, module in model.named_modules()
        if library and isinstance(module, library.PreTrainedModel)
    }


def built_from(kind: Any, config: Any, **arguments: Any) -> Any:
    """A model with fresh weights, of the config's dtype. The config is left alone."""
    return kind._from_config(copy.deepcopy(config), **arguments).eval()


def built_like(model: Any, config: Any) -> Any:
    """A model of the same class and attention code. Its weights hold whatever was in memory, which is quick."""
    from transformers.initialization import no_init_weights

    with no_init_weights(), torch.random.fork_rng(devices=[]):
        return built_from(type(model), config, attn_implementation=model.config._attn_implementation)


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the logs of transformers while a config is only being tried."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


def in_own_format(model: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Undo what `save_pretrained` does to a state_dict: it goes by older module names, and joins or splits tensors."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    state = model.state_dict()
    own = {id(tensor): key for key, tensor in state.items()}
    renamed = {key: own.get(id(tensor)) for key, tensor in loading.revert_weight_conversion(model, state).items()}
    transforms = get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    found, pending = {}, dict[str, Any]()
    for key in sorted(saved, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters)
        if key in state or renamed.get(key) or pattern is None:
            found[key if key in state else renamed.get(key) or key] = saved[key]
        else:
            converter = next(one for one in converters if pattern in one.source_patterns)
            pending.setdefault(target, copy.deepcopy(converter)).add_tensor(target, key, pattern, saved[key])
    for target, converter in pending.items():
        for key, value in converter.convert(target, model=model, config=model.config).items():
            found[key] = value[0] if isinstance(value, list) else value
    return found
