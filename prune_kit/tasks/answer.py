"""What a model gave for one call, with a name for each tensor."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.model.example import Example
from prune_kit.model.nested import is_images, tensors_in
from prune_kit.model.padding import Padding

WHOLE = "output"  # the name of an output that is one tensor
_BY_PRODUCTS = re.compile(r"(^|[._])(loss(es|_dict)?|cache|past_key_values|presents?|mems|auxiliary_outputs)($|[._])")
_ON_REQUEST = re.compile(r"(hidden_states|attentions)($|\.)")
_HEADS = re.compile(r"(logits|pred_\w+|_embeds)$")
_BEHIND_A_HEAD = re.compile(r"last_hidden_state|pooler_output")


@dataclass(frozen=True)
class Answer:
    """`raw_scores` has, for each last layer of a detector, its logits before top-k, and the op that squashed them."""

    output: Any
    call: Example
    padding: Padding
    raw_scores: Mapping[str, list[tuple[str, Tensor]]] = field(default_factory=dict)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return real_outputs(self.output)

    @property
    def images(self) -> Tensor | None:
        """The first batch of images among the inputs."""
        return next(filter(is_images, tensors_in((self.call.args, self.call.kwargs))), None)


def named_outputs(output: Any) -> dict[str, Tensor]:
    """Keys, fields and positions, joined by dots, as in "logits" or "0.boxes"."""
    return {".".join(path) or WHOLE: tensor for path, tensor in _walk(output, ())}


def real_outputs(output: Any) -> dict[str, Tensor]:
    """By name. A complex one gets a last axis for its two parts."""
    named = named_outputs(output).items()
    return {name: torch.view_as_real(one.resolve_conj()) if one.is_complex() else one for name, one in named}


def _walk(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif len(path) < 8 and not isinstance(value, nn.Module | type) and "Cache" not in type(value).__name__:
        for key, part in _parts(value):
            yield from _walk(part, (*path, str(key)))


def _parts(value: Any) -> Collection[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value))
    if dataclasses.is_dataclass(value):
        return [(one.name, getattr(value, one.name, None)) for one in dataclasses.fields(value)]
    return getattr(value, "__dict__", {}).items()


def worth_keeping(answer: Answer) -> list[str]:
    """The outputs to preserve: no cache, no returned loss, and no inner states that the call did not ask for."""
    floats = [name for name, tensor in answer.tensors.items() if tensor.is_floating_point()]
    has_head = any(map(_HEADS.search, floats))

    def is_wanted(name: str) -> bool:
        if inner := _ON_REQUEST.search(name):
            return bool(answer.call.kwargs.get(f"output_{inner[1]}"))
        is_inner = has_head and _BEHIND_A_HEAD.search(name)
        return answer.tensors[name].ndim > 0 and not (is_inner or _BY_PRODUCTS.search(name))

    return list(filter(is_wanted, floats)) or floats
