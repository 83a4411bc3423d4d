"""Any file or folder of weights, as the dict that `save` or Lightning writes."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from itertools import starmap
from pathlib import Path
from typing import Any

from torch import Tensor

from prune_kit.model.naming import plain_name
from prune_kit.storage.paths import PathLike, is_file, is_folder, is_local, locate, open_file
from prune_kit.storage.pickled import read_pickled
from prune_kit.storage.pretrained.record import read_record
from prune_kit.storage.safetensor import SUFFIX, read_safetensors
from prune_kit.storage.sharded import read_weights
from prune_kit.surgery.plan import noted_buffers, noted_edits
from prune_kit.surgery.record import is_record

_PRETRAINED = ("model.safetensors", "pytorch_model.bin")


def read(path: PathLike) -> dict[str, Any]:
    """The contents of a file, without running any code from it."""
    if is_folder(path) and is_file(os.path.join(path, "meta.pt")):
        return _read_sharded(path)
    contents = _read_pretrained(path) if is_folder(path) else _read_file(path)
    if isinstance(contents, dict) and contents and all(starmap(_is_state, contents.items())):
        return with_no_record(contents) | ((is_folder(path) and read_record(path)) or {})
    if not isinstance(contents, dict) or not isinstance(contents.get("state_dict"), dict):
        raise ValueError(f"{path} is neither a file from prune_kit.save, a Lightning checkpoint nor a state_dict.")
    return contents


def with_no_record(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A state_dict as `save` would have written it, knowing no more of the cut than its metadata tells."""
    state = {plain_name(name): value for name, value in state_dict.items() if not is_record(name)}
    noted = {"edits": noted_edits(state_dict), "other_buffers": noted_buffers(state_dict)}
    return {"format_version": 1, "state_dict": state, "dense_shapes": {}, "groups": {}, **noted}


def _is_state(key: Any, value: Any) -> bool:
    """What a module's `get_extra_state` returns need be no tensor."""
    return isinstance(key, str) and (isinstance(value, Tensor) or key.endswith("_extra_state"))


def _read_file(path: PathLike) -> Any:
    return read_safetensors(path) if os.fspath(path).lower().endswith(SUFFIX) else read_pickled(path)


def _read_sharded(path: PathLike) -> dict[str, Any]:
    system, name = locate(path)
    contents = read_pickled(os.path.join(path, "meta.pt"))
    if is_local(path):
        return contents | {"state_dict": read_weights(Path(name))}
    with tempfile.TemporaryDirectory() as folder:
        system.get(name.rstrip("/") + "/", folder, recursive=True)
        return contents | {"state_dict": read_weights(Path(folder))}


def _read_pretrained(folder: PathLike) -> Any:
    """A folder from `save_pretrained`: one file of weights, or an index of several."""
    for name in _PRETRAINED:
        if is_file(single := os.path.join(folder, name)):
            return _read_file(single)
        if is_file(index := f"{single}.index.json"):
            try:
                with open_file(index) as file:
                    parts = [os.path.join(folder, part) for part in sorted(set(json.load(file)["weight_map"].values()))]
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"{index} is damaged: it names no files of weights.") from error
            return {key: value for part in parts for key, value in _read_file(part).items()}
    raise IsADirectoryError(f"{folder} is a folder with no {' or '.join(_PRETRAINED)}, and no sharded checkpoint.")
