"""Opening a pruned Hugging Face model from its folder alone."""

from __future__ import annotations

import inspect
import os
from typing import Any

import torch

from prune_kit.compat.extras import require
from prune_kit.compat.huggingface import WEIGHTS_FIELD, built_from
from prune_kit.storage.models import load
from prune_kit.storage.paths import PathLike
from prune_kit.storage.pretrained.record import CONFIG, read_record

GENERATION_CONFIG = "generation_config.json"


def from_pretrained(folder: PathLike, **settings: Any) -> Any:
    """The pruned model that `save_pretrained` wrote to a local folder, on the CPU and in eval mode.

    `settings` override fields of the config, such as `dtype` or `attn_implementation`. No code in the folder is run.
    """
    require("huggingface", "from_pretrained")
    import transformers

    folder = os.path.expanduser(folder)
    if not os.path.isfile(os.path.join(folder, CONFIG)):
        raise FileNotFoundError(f"{folder} is no local folder from save_pretrained: it has no {CONFIG}.")
    name = next(iter(transformers.PreTrainedConfig.get_config_dict(folder)[0].get("architectures") or ()), "")
    kind: Any = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise ValueError(
            f"{folder} holds a {name or 'model with no architecture in its config'}, which is no class of "
            "transformers. Build the full-size model yourself, and call prune_kit.load(model, folder)."
        )
    config, unknown = kind.config_class.from_pretrained(folder, return_unused_kwargs=True, **settings)
    if odd := sorted(settings.keys() & unknown.keys()):
        raise TypeError(f"from_pretrained takes fields of the config, and {type(config).__name__} has no {odd[0]!r}.")
    vars(config).pop(WEIGHTS_FIELD, None)
    config.name_or_path = folder
    read_record(folder)  # says so if the record is missing, before any model is built
    with torch.random.fork_rng(devices=[]):  # the fresh weights are all overwritten
        model = _filled(kind, config, folder)
    if model.can_generate() and os.path.isfile(os.path.join(folder, GENERATION_CONFIG)):
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.eval()


def _filled(kind: Any, config: Any, folder: str) -> Any:
    """A constructor's switches, such as `add_pooling_layer`, are in no config, so only the weights tell of them."""
    defaults = {name: one.default for name, one in inspect.signature(kind.__init__).parameters.items()}
    errors = []
    for switch in [{}, *({name: not value} for name, value in defaults.items() if isinstance(value, bool))]:
        try:
            return load(built_from(kind, config, **switch), folder)
        except ValueError as error:
            errors.append(error)
    raise errors[0]
