"""The settings under which prune_kit runs a model."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from prune_kit.compat.pytorch import steady_cudnn_tf32


@contextmanager
def sandbox(device: torch.device) -> Iterator[None]:
    """Run eagerly and from a fixed seed, and leave the caller's random numbers as they were."""
    accelerators = [] if device.type == "cpu" else [device]
    with (
        torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"),
        torch.compiler.set_stance("force_eager"),
        torch.no_grad(),
        seeded_without_torch(0),
    ):
        torch.default_generator.manual_seed(0)
        if accelerators:
            state = torch.Generator(device).manual_seed(0).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


@contextmanager
def seeded_without_torch(seed: int) -> Iterator[None]:
    """A forward may draw from Python or NumPy, to skip layers or to pick a scale."""
    states = random.getstate(), np.random.get_state(legacy=False)
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def enter_training(model: nn.Module) -> None:
    """Switch on training-only paths. Norms stay in eval mode, where a batch of one is legal and no statistic moves."""
    model.train()
    for module in model.modules():
        if hasattr(module, "running_mean"):
            module.training = False


@contextmanager
def full_precision(device: torch.device, *, tf32: bool = False) -> Iterator[None]:
    """Turn off autocast and TF32, since a least-squares fit needs full float32 precision.

    `tf32` allows TF32, which is enough to compare cuts, and is several times as fast on an NVIDIA GPU.
    """
    backends: Any = torch.backends
    with ExitStack() as undo, torch.autocast(device.type, enabled=False), torch.autocast("cpu", enabled=False):
        for setting in (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn):
            if setting.fp32_precision not in ("none", "ieee"):  # both mean full precision on the CPU
                _set_precision(setting, "ieee", undo)
        if device.type == "cuda":
            # This covers all of CUDA. An op follows it, unless the op has a value of its own.
            _set_precision(backends.cudnn, precision := "tf32" if tf32 else "ieee", undo)
            for setting in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
                if setting.fp32_precision != precision:
                    _set_precision(setting, precision, undo)
            undo.enter_context(steady_cudnn_tf32(tf32))
        yield


def _set_precision(setting: Any, precision: str, undo: ExitStack) -> None:
    # A setting reads as the global one while it has no value of its own. Writing that back would pin it.
    backends: Any = torch.backends
    with backends.flags(fp32_precision="none"):
        undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
    setting.fp32_precision = precision
