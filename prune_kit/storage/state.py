"""What is saved of a model."""

from __future__ import annotations

from typing import Any

from torch import nn

from prune_kit.compat.pytorch import Conv
from prune_kit.model.naming import named_modules, plain_name
from prune_kit.surgery.plan import module_edits
from prune_kit.surgery.record import is_record
from prune_kit.surgery.tensors import cut_buffers, dense_shapes

FORMAT_VERSION = 3


def saved_state(model: nn.Module) -> dict[str, Any]:
    """What `save` writes. docs/files.md describes it."""
    state = {plain_name(name): value for name, value in model.state_dict().items() if not is_record(name)}
    return {
        "format_version": FORMAT_VERSION,
        "edits": module_edits(model).state_dict().get("edits", []),
        "state_dict": state,
        "other_buffers": cut_buffers(model, state),
        "dense_shapes": {name: list(shape) for name, shape in dense_shapes(model).items()},
        # A computed number of groups is often one of NumPy's integers, which `load` would refuse.
        "groups": {name: int(conv.groups) for name, conv in named_modules(model).items() if isinstance(conv, Conv)},
    }
