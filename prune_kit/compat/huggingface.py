"""Names in transformers that are not part of its documented interface. tests/storage checks them."""

from __future__ import annotations

import sys

from torch import nn


def pretrained_models(model: nn.Module) -> list[nn.Module]:
    """Those in `model`, outermost first."""
    library = sys.modules.get("transformers.modeling_utils")
    return [module for module in model.modules() if library and isinstance(module, library.PreTrainedModel)]


def pretrained_keys(model: nn.Module) -> dict[str, str]:
    """The model's own key for each that `save_pretrained` writes. Since version 5, that goes by older module names."""
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is None or model not in pretrained_models(model):
        return {}
    state = model.state_dict()
    own = {id(tensor): key for key, tensor in state.items()}
    saved = loading.revert_weight_conversion(model, state)
    return {key: own[id(tensor)] for key, tensor in saved.items() if id(tensor) in own}
