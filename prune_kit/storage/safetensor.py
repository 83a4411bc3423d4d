"""The .safetensors format: tensors under their state_dict keys, and all else as JSON in the header."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prune_kit.compat.extras import require
from prune_kit.storage.paths import PathLike, open_file
from prune_kit.surgery.record import marked, unmarked

SUFFIX = ".safetensors"
_RECORD, _CHECKSUM = "prune_kit", "prune_kit_crc32"


def write_safetensors(contents: Mapping[str, Any], path: Path) -> None:
    require("safetensors", "A .safetensors file")
    from safetensors.torch import save

    tensors = {}
    for name, value in (contents["state_dict"] | contents["other_buffers"]).items():
        if not isinstance(value, Tensor):
            raise ValueError(f"A .safetensors file holds only tensors, and the model's {name} is none. Use .pt.")
        if value.layout != torch.strided:
            raise ValueError(f"A .safetensors file holds only dense tensors, and {name} is sparse. Use .pt.")
        tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)  # ties are refused
    rest = {key: value for key, value in contents.items() if key != "state_dict"}
    record = json.dumps(marked(rest | {"other_buffers": list(contents["other_buffers"])}))
    path.write_bytes(save(tensors, {"format": "pt", _RECORD: record, _CHECKSUM: _checksum(record, tensors)}))


def read_safetensors(path: PathLike) -> dict[str, Any]:
    """What `write_safetensors` was given, or for a file from elsewhere, its tensors."""
    require("safetensors", "A .safetensors file")
    from safetensors import SafetensorError
    from safetensors.torch import load

    with open_file(path) as file:
        raw = file.read()
    try:
        tensors = load(raw)
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or no .safetensors file.") from error
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")]).get("__metadata__") or {}
    if _RECORD not in header and _CHECKSUM not in header:
        return tensors
    if header.get(_CHECKSUM) != _checksum(header.get(_RECORD, ""), tensors):
        raise ValueError(f"{path} is damaged: its checksum doesn't match.")
    rest = json.loads(header[_RECORD], object_hook=unmarked)
    return rest | {"other_buffers": {name: tensors.pop(name) for name in rest["other_buffers"]}, "state_dict": tensors}


def _checksum(record: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(record.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
