"""Where a command writes, so that it loses none of the user's files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any

from prune_kit.storage.atomic import atomic_write
from prune_kit.storage.paths import PathLike, is_file, is_folder, is_local, locate


class Outputs:
    """A file that the user named is replaced. A default path is never an input, and its earlier result is kept.

    Args:
        args: The command line.
        parsed: What was read from it and from configs. Any text in either may name an input.
        named: Whether the user named the file to write.
    """

    def __init__(self, args: Sequence[str], parsed: Any, *, named: bool = False) -> None:
        self._inputs = {*_texts(parsed), *args, *(arg.partition("=")[2] for arg in args)}
        self._named = named

    def choose(self, path: str) -> str:
        """The path to write. It is checked before the work, whose result would otherwise be lost."""
        while not self._named and any(_is_same_file(path, text) for text in self._inputs):
            stem, suffix = os.path.splitext(path)
            path = f"{stem}-new{suffix}"
        if is_folder(path):
            raise IsADirectoryError(f"{path} is a folder; give the name of a file.")
        if is_local(path):
            folder = next(parent for parent in Path(locate(path)[1]).resolve().parents if parent.exists())
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise OSError(f"{path} can't be written: {folder} is {'read-only' if folder.is_dir() else 'a file'}.")
        return path

    def writing(self, path: str) -> AbstractContextManager[PathLike]:
        """Where to write the result for `path`. At a default path, it goes into place once it is whole."""
        return nullcontext(path) if self._named else atomic_write(path, keep_earlier=True)


def unused_name(path: str, note: str) -> str:
    """A path that doesn't exist yet, such as pruned-interrupted.pt, or else pruned-interrupted-2.pt."""
    stem, suffix = os.path.splitext(path)
    names = (f"{stem}-{note}{f'-{number}' * (number > 1)}{suffix}" for number in count(1))
    return next(name for name in names if not (is_file(name) or is_folder(name)))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _is_same_file(first: str, second: str) -> bool:
    first, second = (os.path.expanduser(name.removeprefix("file://")) for name in (first, second))
    if "://" in first:
        return first == second
    return os.path.isfile(first) and os.path.isfile(second) and os.path.samefile(first, second)
