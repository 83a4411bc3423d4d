"""Reading the folder that ModelParallelStrategy saves, in one process and without running code from it."""

from __future__ import annotations

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_PREFIX = "state_dict."
_RECORDS = "torch.distributed.checkpoint.metadata"
_OTHERS = {
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
    "torch.Size",
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _OTHERS or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        if module == _RECORDS and "." not in name:
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == _RECORDS:
                return found
        raise pickle.UnpicklingError(f"its index holds a Python object ({module}.{name})")


def read_weights(folder: Path) -> dict[str, Tensor]:
    import torch.distributed.checkpoint as shards

    try:
        with (folder / ".metadata").open("rb") as file:
            index = _IndexUnpickler(file).load().state_dict_metadata
        weights = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype)
            for name, entry in index.items()
            if name.startswith(_PREFIX)
        }
        with warnings.catch_warnings(action="ignore"):  # that it loads in a single process
            shards.load(weights, checkpoint_id=folder, no_dist=True)
    except (Exception, shards.CheckpointException) as error:
        raise ValueError(f"{folder} can't be read as a sharded checkpoint: {str(error).splitlines()[-1]}") from error
    return {name.removeprefix(_PREFIX): tensor for name, tensor in weights.items()}
