"""Writing a file so that a failure leaves the old one in place."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from prune_kit.storage.paths import PathLike, is_local, locate

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ONNX_WEIGHTS = ".data"


@contextmanager
def atomic_write(path: PathLike, *, keep_earlier: bool = False) -> Iterator[Path]:
    """Yield a temporary local path, which replaces `path` if the block succeeds. Files put beside it go along.

    With `keep_earlier`, what would be replaced gets a numbered name instead, once the new files are whole.
    """
    system, name = locate(path)
    if system.isdir(name):
        raise IsADirectoryError(f"{path} is a folder; give the name of a file.")
    target = None
    if is_local(path):
        target = Path(name) if keep_earlier else Path(name).resolve()  # a link is set aside, not written through
    try:
        if target:
            target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target and target.parent, prefix=".writing-") as folder:
            temporary = Path(folder, (target or Path(name)).name)
            try:
                yield temporary
            except RuntimeError:  # PyTorch's writer hides the system's error, so meet it again
                with temporary.open("ab") as probe:
                    probe.write(bytes(2**16))
                raise
            written = [*(file for file in temporary.parent.iterdir() if file != temporary), temporary]
            parent = name.removesuffix(temporary.name)
            if target:
                _flush(written, target.parent)
            if keep_earlier:
                _set_aside(system, parent, [file.name for file in written])
            if target:
                for file in written:
                    file.replace(target.parent / file.name)
            else:
                system.makedirs(parent, exist_ok=True)
                for file in written:
                    system.put_file(str(file), parent + file.name)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(error.errno, f"{path} could not be written: {error.strerror}.") from None


def _flush(files: list[Path], folder: Path) -> None:
    for file in files:
        with file.open("rb+") as written:
            os.fsync(written.fileno())
        if (folder / file.name).exists():
            shutil.copymode(folder / file.name, file)


def _set_aside(system: Any, parent: str, names: list[str]) -> None:
    """Files that belong together get one number: pruned.pt and search.json become pruned-v1.pt and search-v1.json."""
    weights = [name + _ONNX_WEIGHTS for name in names if system.exists(parent + name + _ONNX_WEIGHTS)]
    if not (earlier := [name for name in dict.fromkeys(names + weights) if system.exists(parent + name)]):
        return
    for number in count(1):
        if weights:  # an ONNX file finds these by their name, so they keep it, in a numbered folder
            moved = {name: f"{Path(names[-1]).stem}-v{number}/{name}" for name in earlier}
        else:
            moved = {name: f"{Path(name).stem}-v{number}{Path(name).suffix}" for name in earlier}
        if not any(system.lexists(parent + new.partition("/")[0]) for new in moved.values()):
            break
    for name, new in moved.items():
        if weights:
            system.makedirs(parent + new.partition("/")[0], exist_ok=True)
        system.mv(parent + name, parent + new)
        print(f"The earlier {name} is now {new}.", file=sys.stderr)
