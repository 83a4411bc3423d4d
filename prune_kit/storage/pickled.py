"""Reading PyTorch's own file format, checked for damage and without running code from it."""

from __future__ import annotations

import argparse
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import IO, Any

import torch

from prune_kit.storage.paths import PathLike, open_file

# Pure paths, since neither system can build the other's concrete ones.
_PLAIN: dict[str, Any] = {"argparse.Namespace": argparse.Namespace, "types.SimpleNamespace": SimpleNamespace} | {
    f"{module}.{pure}{name}": kind
    for module in ("pathlib", "pathlib._local")
    for pure in ("", "Pure")
    for name, kind in (("PosixPath", PurePosixPath), ("WindowsPath", PureWindowsPath))
}
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class Unread:
    """Stands for an object whose class is never imported."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def plain_hyperparameters() -> AbstractContextManager[None]:
    """Lets `weights_only=True` read paths and namespaces."""
    return _allowing(_PLAIN)


def _allowing(classes: Mapping[str, Any]) -> AbstractContextManager[None]:
    allowed = torch.serialization.get_safe_globals()  # leaving the block would forbid these too
    return torch.serialization.safe_globals([(k, name) for name, k in classes.items() if (k, name) not in allowed])


def read_pickled(path: PathLike) -> Any:
    """Beside its weights, a Lightning checkpoint may hold objects of any class, since nothing here needs them."""
    foreign: list[str] = []
    with open_file(path) as file:
        try:
            if zipfile.is_zipfile(file):
                _check_sums(file)
                file.seek(0)
                foreign = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
            file.seek(0)
            stand_ins = {name: type(name, (Unread,), {}) for name in foreign}
            with _allowing(stand_ins):
                contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file fails in the zip reader or the unpickler, in many ways
            if isinstance(error, pickle.UnpicklingError) and (foreign or "Unsupported global" in str(error)):
                found = foreign or str(error).partition("Unsupported global: GLOBAL ")[2].split()[:1]
                raise _holds_objects(path, found) from error
            raise ValueError(f"{path} is truncated, damaged or no PyTorch file.") from error
    needed = contents
    if isinstance(contents, dict) and "pytorch-lightning_version" in contents:
        needed = contents.get("state_dict")
        contents |= {key: {} for key in _HYPERPARAMETERS if not isinstance(contents.get(key, {}), dict)}
    if foreign and (found := sorted(set(_unread_in(needed, set())))):
        raise _holds_objects(path, found)
    return contents


def _check_sums(file: IO[bytes]) -> None:
    """torch.load doesn't. A sum of 0 means that the writer was told to compute none."""
    with zipfile.ZipFile(file) as archive:
        for entry in filter(lambda entry: entry.CRC, archive.infolist()):
            with archive.open(entry) as part:
                while part.read(2**24):
                    pass


def _unread_in(value: Any, seen: set[int]) -> Iterable[str]:
    if isinstance(value, Unread):
        yield type(value).__name__
    elif isinstance(value, type) and issubclass(value, Unread):
        yield value.__name__
    elif isinstance(value, dict | list | tuple | set) and id(value) not in seen:
        seen.add(id(value))
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _unread_in(part, seen)


def _holds_objects(path: PathLike, names: list[str]) -> ValueError:
    return ValueError(
        f"{path} holds a Python object ({', '.join(names[:3])}), and prune_kit loads only tensors and plain values. "
        "Save the model's state_dict instead, or if you trust the file, allow that class with "
        "torch.serialization.safe_globals."
    )
