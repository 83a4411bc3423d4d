"""Paths as Lightning takes them: local, or any URL that fsspec knows."""

from __future__ import annotations

import os
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]


def locate(path: PathLike) -> tuple[Any, str]:
    """The file system, and the path within it."""
    name = os.fspath(path)
    # fsspec reads "::" as a chain of URLs, even in a local name.
    return url_to_fs(name) if "://" in name else (LocalFileSystem(), os.path.abspath(os.path.expanduser(name)))


def is_local(path: PathLike) -> bool:
    return isinstance(locate(path)[0], LocalFileSystem)


def is_file(path: PathLike) -> bool:
    system, name = locate(path)
    return system.isfile(name)


def is_folder(path: PathLike) -> bool:
    system, name = locate(path)
    return system.isdir(name)


def open_file(path: PathLike) -> Any:
    system, name = locate(path)
    return system.open(name, "rb")
