"""The one call into the C library's allocator."""

from __future__ import annotations

import ctypes
import platform


def release_free_memory() -> None:
    """glibc keeps the gaps between tensors, and a tensor of the same size does not fit into one again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
