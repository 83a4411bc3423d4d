"""Writing a file so that a failure leaves the old one in place."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prune_kit.storage.paths import PathLike, is_local, locate

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary local path, which replaces `path` if the block succeeds. Files put beside it go along."""
    system, name = locate(path)
    if system.isdir(name):
        raise IsADirectoryError(f"{path} is a folder; give the name of a file.")
    target = Path(name).resolve() if is_local(path) else None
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
            if target:
                _move(written, target.parent)
            else:
                parent = name.removesuffix(temporary.name)
                system.makedirs(parent, exist_ok=True)
                for file in written:
                    system.put_file(str(file), parent + file.name)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(error.errno, f"{path} could not be written: {error.strerror}.") from None


def _move(files: list[Path], folder: Path) -> None:
    for file in files:
        with file.open("rb+") as written:
            os.fsync(written.fileno())
        if (folder / file.name).exists():
            shutil.copymode(folder / file.name, file)
    for file in files:
        file.replace(folder / file.name)
