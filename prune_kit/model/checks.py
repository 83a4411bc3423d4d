"""What a model must be for prune_kit to take it."""

from __future__ import annotations

import torch
from torch import nn


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module; got a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("A TorchScript module can't be pruned. Prune the eager model, then script the result.")
    devices: dict[torch.device, str] = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} belongs to a lazy module and has no shape yet. Run the model once first.")
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values to score.")
        devices.setdefault(parameter.device, name)
    if len(devices) > 1:
        places = " and ".join(f"{name} is on {device}" for device, name in devices.items())
        raise ValueError(f"The model must be on one device, but {places}.")
