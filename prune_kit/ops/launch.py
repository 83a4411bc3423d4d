"""Compile the .cu sources with NVRTC at first use, and launch them on PyTorch's current stream."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from prune_kit.compat.pytorch import raw_stream

# ROCm builds call their GPUs "cuda" too, and are served by the references.
NVIDIA = torch.version.hip is None
SOURCES = Path(__file__).parent
_MAX_TABLE_BYTES = 32_764 - 64  # the limit on a kernel's parameters, less room for its pointer arguments


@dataclass(frozen=True)
class Kernel:
    source: Path
    name: str
    threads: int
    defines: tuple[str, ...] = ()


@functools.cache
def compile_kernel(kernel: Kernel, arch: str) -> bytes:
    """The kernel's cubin for an architecture such as "sm_90". Needs no GPU."""
    defines = "".join(f"#define {define}\n" for define in (f"THREADS {kernel.threads}", *kernel.defines))
    text = defines + (SOURCES / "common.cu").read_text("utf-8") + "#line 1\n" + kernel.source.read_text("utf-8")
    try:
        from cuda.core import Program, ProgramOptions

        options = ProgramOptions(name=kernel.source.name, arch=arch, std="c++17")
        return bytes(Program(text, "c++", options).compile("cubin").code)
    except Exception as error:
        raise RuntimeError(
            f"prune_kit could not build its CUDA kernel {kernel.name} for {arch}. It needs the packages cuda-core "
            f"and cuda-bindings, and the NVRTC library that comes with PyTorch's CUDA build. The cause: {error}"
        ) from error


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"prune_kit could not run a CUDA kernel: {result[0].name}")
    return result[-1]


@functools.cache
def _load(kernel: Kernel, device: int) -> tuple[Any, Any, Any]:
    """The driver's module, the device's context and the kernel's function in it."""
    cubin = compile_kernel(kernel, "sm_{}{}".format(*torch.cuda.get_device_capability(device)))
    from cuda.bindings import driver

    context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))
    _checked(driver.cuCtxPushCurrent(context))
    try:
        module = _checked(driver.cuModuleLoadData(cubin))
        return driver, context, _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
    finally:
        driver.cuCtxPopCurrent()


class Launch:
    """A kernel, its grid and its first argument: a struct, passed by value.

    Passing by value needs no copy to the device, so a launch never waits and a CUDA graph can capture it.
    """

    def __init__(self, kernel: Kernel, blocks: int, argument: bytes, shared_bytes: int = 0) -> None:
        self.kernel, self.blocks, self.shared_bytes = kernel, blocks, shared_bytes
        self.argument = ctypes.create_string_buffer(argument, len(argument))

    def __call__(self, device: int, *pointers: int) -> None:
        """Run on the device's current stream, with `pointers` as the remaining arguments."""
        driver, context, function = _load(self.kernel, device)
        values = [ctypes.c_void_p(pointer) for pointer in pointers]
        arguments = (ctypes.c_void_p * (len(values) + 1))(*map(ctypes.addressof, (self.argument, *values)))
        stream = raw_stream(device)
        shape = (self.blocks, 1, 1, self.kernel.threads, 1, 1, self.shared_bytes)
        # The calling thread may have another device's context, or none yet.
        _checked(driver.cuCtxPushCurrent(context))
        try:
            _checked(driver.cuLaunchKernel(function, *shape, stream, ctypes.addressof(arguments), 0))
        finally:
            driver.cuCtxPopCurrent()


def table_launches(kernel: Kernel, entries: Sequence[tuple[bytes, int]]) -> list[Launch]:
    """Pack (entry, its number of blocks) pairs into common.cu's Table: one launch, unless they overflow it."""
    if not entries:
        return []
    entry_bytes = len(entries[0][0])
    most = _MAX_TABLE_BYTES // (entry_bytes + 4) // 2 * 2  # even, so that the entries are aligned to 8 bytes
    # Small tables launch faster, and powers of two keep the number of compiled variants low.
    capacity = min(most, max(64, 1 << (len(entries) - 1).bit_length()))
    sized = Kernel(kernel.source, kernel.name, kernel.threads, (*kernel.defines, f"CAPACITY {capacity}"))
    launches = []
    for start in range(0, len(entries), capacity):
        packed, blocks = zip(*entries[start : start + capacity])
        ends = list(accumulate(blocks))
        table = struct.pack(f"{capacity}I", *ends, *[ends[-1]] * (capacity - len(ends)))
        launches.append(Launch(sized, ends[-1], table + b"".join(packed).ljust(capacity * entry_bytes, b"\0")))
    return launches


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
