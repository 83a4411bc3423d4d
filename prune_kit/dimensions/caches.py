"""A call that continues a sequence from its key-value cache, which the example need not show."""

from __future__ import annotations

import inspect
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.model.copying import device_of, scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.naming import named_modules

TOKENS, CACHED = 6, 3
CACHES = ("cache", "past_key_values", "cache_params")  # its names, in one version of transformers or another
MASKS = {"decoder_input_ids": "decoder_attention_mask", "input_ids": "attention_mask"}


def continuation(model: nn.Module, example: Example) -> Example | None:
    """A call that uses the cache, or None if no module takes one. Any one layer may supply the cache's length."""
    names = [name for name, module in named_modules(model).items() if _cache_name(module)]
    if not names:
        return None
    module, seen = named_modules(trial := scratch_copy(model))[names[0]], list[dict[str, Any]]()
    parameters = _parameters(module)
    with module.register_forward_pre_hook(lambda _, a, k: seen.append(dict(zip(parameters, a)) | k), with_kwargs=True):
        example.run(trial)
    for ids in (ids for ids in MASKS if ids in parameters and seen):
        # An encoder's inputs stay as they are.
        given = {key: value for key, value in seen[0].items() if isinstance(value, Tensor) and key != "labels"}
        rest = {key: value for key, value in given.items() if ids != "input_ids" and not key.startswith("decoder_")}
        with suppress(Exception):  # the user's forward can raise anything, and an encoder has no cache
            (call := Example((), rest, partial(_continued, names[0], ids))).run(trial)
            return call
    return None


def _parameters(module: nn.Module) -> list[str]:
    with suppress(TypeError, ValueError):  # a scripted forward has no signature
        return list(inspect.signature(module.forward).parameters)
    return []


def _cache_name(module: nn.Module) -> str | None:
    parameters = _parameters(module)
    return next((name for name in CACHES if name in parameters and MASKS.keys() & parameters), None)


def _continued(name: str, key: str, model: nn.Module, /, **rest: Tensor) -> Tensor:
    module, rows = named_modules(model)[name], max(map(len, rest.values()), default=1)
    ids = torch.arange(1, TOKENS + 1, device=device_of(model)).expand(rows, -1)
    mask = (ids > 1).long()  # padded on the left, so that a mask is built to the cache's length
    start = module(**rest, **{key: ids[:, :CACHED], MASKS[key]: mask[:, :CACHED]}, use_cache=True)
    cache = next(start[field] for field in CACHES if field in start)
    then = {key: ids[:, CACHED:], MASKS[key]: mask, str(_cache_name(module)): cache}
    return module(**rest, **then, use_cache=True)[0]
