"""The kinds of edit that a Plan is made of. Each names a tensor or a module, and holds only plain values."""

from prune_kit.surgery.edits.attributes import SetAttribute
from prune_kit.surgery.edits.base import ModuleEdit
from prune_kit.surgery.edits.configs import CONFIG_CHANGES, Describe
from prune_kit.surgery.edits.removal import Bypass, Replace
from prune_kit.surgery.edits.resizing import LimitUpsampling, Resize, ResizeAround
from prune_kit.surgery.edits.tensors import Resample, Slice
from prune_kit.surgery.edits.tokens import FirstToken, ReadFirstToken

__all__ = [
    "CONFIG_CHANGES",
    "MODULE_EDITS",
    "Bypass",
    "Describe",
    "Edit",
    "FirstToken",
    "LimitUpsampling",
    "ModuleEdit",
    "ReadFirstToken",
    "Replace",
    "Resample",
    "Resize",
    "ResizeAround",
    "SetAttribute",
    "Slice",
    "TensorEdit",
]

TensorEdit = Slice | Resample
Edit = TensorEdit | ModuleEdit
MODULE_EDITS: tuple[type[ModuleEdit], ...] = (
    SetAttribute,
    Resize,
    ResizeAround,
    LimitUpsampling,
    FirstToken,
    ReadFirstToken,
    Bypass,
    Replace,
    Describe,
)
