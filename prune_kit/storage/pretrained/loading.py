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
    """Open a pruned Hugging Face model from its folder alone. No code in the folder is run.

    Args:
        folder: A local folder that the pruned model's `save_pretrained` wrote.
        **settings: Fields of the config to override, such as `dtype` or `attn_implementation`.

    Returns:
        The pruned model, on the CPU and in eval mode.

    Raises:
        FileNotFoundError: If the folder has no config.
        ValueError: If transformers lacks the model's class. Build the model yourself then, and call `load`.
        TypeError: If a setting is no field of the config.

    Example:
        >>> import prune_kit, torch, transformers
        >>> sizes = {"hidden_size": 8, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
        >>> model = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes))
        >>> pruner = prune_kit.Pruner(model, torch.randint(20, (2, 6)), sparsity=0.5, dimensions=["channels"])
        >>> pruner.step(1.0)
        >>> pruner.shrink().save_pretrained("small")
        >>> prune_kit.from_pretrained("small").encoder.layer[0].intermediate.dense.out_features
        32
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
