"""One more entry in a state_dict, for edits that change the outputs and show in no tensor.

The metadata that `note_edits` writes is lost when the entries are copied to a plain dict or a .safetensors file.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

KEY = "_prune_kit_record"


def is_record(key: str) -> bool:
    return key.rpartition(".")[2] == KEY


def encoded(edits: list[dict[str, Any]]) -> Tensor:
    """The edits as bytes, which survive a cast to any float type."""
    return torch.tensor(list(json.dumps(marked(edits), sort_keys=True).encode()), dtype=torch.uint8, device="cpu")


def decoded(record: Tensor) -> list[dict[str, Any]]:
    try:
        text = bytes(record.float().round().to(torch.uint8).tolist())
        return [dict(edit) for edit in json.loads(text, object_hook=unmarked)]
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"The state_dict is damaged: its entry {KEY} can't be read.") from error


def marked(value: Any) -> Any:
    """JSON would turn a tuple into a list, and a model that compares sizes tells them apart."""
    if isinstance(value, Mapping):
        return {key: marked(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return {"()": marked(list(value))}
    return list(map(marked, value)) if isinstance(value, list) else value


def unmarked(value: dict[str, Any]) -> Any:
    return tuple(value["()"]) if "()" in value else value
