"""Brings BatchNorm's statistics up to date after a refit."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.budget import NORMS
from prune_kit.calibration.gram import most_precise
from prune_kit.compat.pytorch import BatchNorm
from prune_kit.model.naming import is_within, named_modules


def update_norms(batches: Batches, model: nn.Module) -> None:
    """Give the norms new statistics, and the scale and shift that go with them.

    The refit was made for what the norms compute now, so that function stays. With true statistics, training mode
    computes it too, and fine-tuning starts from the refitted model.
    """
    norms = {
        name: module
        for name, module in named_modules(model).items()
        if isinstance(module, BatchNorm)
        and all(tensor is not None for tensor in (module.running_mean, module.weight, module.bias))
        and not is_within(name, batches.outside)
    }
    moments: dict[str, tuple[int, Tensor, Tensor]] = {}
    precise = most_precise(batches.device)

    def record(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0]
        if values.numel():
            variance, mean = torch.var_mean(values.float(), [0, *range(2, values.ndim)], correction=0)
            count, mean = values.numel() // values.shape[1], mean.to(precise)
            seen, first, second = moments.get(name, (0, 0.0, 0.0))
            moments[name] = seen + count, first + count * mean, second + count * (variance + mean.square())

    with ExitStack() as hooks:
        for name, module in norms.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(record, name)))
        for call in batches.some(batches.fitted + batches.held_out, batches.budget.samples(NORMS)) if norms else ():
            call.run(model)

    for name, (count, first, second) in moments.items():
        old = {key: value.to(precise) for key, value in norms[name].state_dict().items()}
        mean = first / count
        variance = (second / count - mean.square()).clamp_min(0)
        # A channel that never varies, being masked or seen once, tells nothing about its spread.
        variance = torch.where(variance > norms[name].eps, variance, old["running_var"])
        slope = old["weight"] / (old["running_var"] + norms[name].eps).sqrt()
        new = {
            "running_mean": mean,
            "running_var": variance,
            "weight": slope * (variance + norms[name].eps).sqrt(),
            "bias": old["bias"] + slope * (mean - old["running_mean"]),
        }
        for key, value in new.items():
            tensor = getattr(norms[name], key)
            tensor.data = value.to(tensor)  # its memory may be the dense model's
