"""The record of the cut that goes with the weights in a folder from `save_pretrained`."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from prune_kit.compat.huggingface import WEIGHTS_FIELD
from prune_kit.storage.atomic import atomic_write
from prune_kit.storage.paths import PathLike, is_file, open_file
from prune_kit.storage.pretrained.rebuilding import has_changes

CONFIG, RECORD = "config.json", "prune_kit.json"
PORTABLE = "config_changes"  # in the record of a folder whose config describes the cut
REFUSAL = "this model is pruned, and its config can't describe the cut. Open it with prune_kit.from_pretrained"


def write_record(record: Mapping[str, Any], folder: PathLike) -> None:
    with atomic_write(os.path.join(folder, RECORD)) as temporary:
        temporary.write_text(json.dumps(_as_json(record)))


def refuse_plain_loading(folder: PathLike) -> None:
    """transformers would fill what is missing at random, and leave out a resize. The tokenizer still opens."""
    config = read_json(folder, CONFIG) | {WEIGHTS_FIELD: REFUSAL}
    with atomic_write(os.path.join(folder, CONFIG)) as temporary:
        temporary.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def read_record(folder: PathLike) -> dict[str, Any] | None:
    """None for a folder with no record, or with one that is left from a model that was since saved over."""
    config = read_json(folder, CONFIG) if is_file(os.path.join(folder, CONFIG)) else {}
    has_record = is_file(os.path.join(folder, RECORD))
    if config.get(WEIGHTS_FIELD) != REFUSAL:
        record = read_json(folder, RECORD) if has_record else {}
        return record if PORTABLE in record and has_changes(config, record[PORTABLE]) else None
    if not has_record:
        raise ValueError(f"{folder} holds a pruned model, but its {RECORD}, which describes the cut, is missing.")
    return read_json(folder, RECORD)


def read_json(folder: PathLike, name: str) -> dict[str, Any]:
    with open_file(path := os.path.join(folder, name)) as file:
        try:
            return {**json.load(file, object_hook=_from_json)}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is truncated or damaged.") from error


def _as_json(value: Any) -> Any:
    """JSON has no tensors, and would turn a tuple into a list."""
    if isinstance(value, Tensor):
        return {"tensor()": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return {"()": _as_json(list(value))}
    return list(map(_as_json, value)) if isinstance(value, list) else value


def _from_json(value: dict[str, Any]) -> Any:
    if "tensor()" in value:
        return torch.tensor(value["tensor()"], dtype=getattr(torch, value["dtype"]))
    return tuple(value["()"]) if "()" in value else value
