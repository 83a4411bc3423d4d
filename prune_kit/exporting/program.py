"""Tracing a model into the program that every exported format starts from."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from prune_kit.model.errors import first_line


def export_program(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any = None
) -> torch.export.ExportedProgram:
    try:
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:  # the user's forward can raise anything
        raise ValueError(f"torch.export can't trace this model ({first_line(error)}).") from error
