"""Compile the .cu sources with NVRTC at first use, and launch them on PyTorch's current stream."""

import ctypes
import functools
import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from prune_kit.compat.pytorch import raw_stream
from prune_kit.ops.compiler import build

# ROCm builds call their GPUs "cuda" too, and are served by the references.
NVIDIA = torch.version.hip is None
SOURCES = Path(__file__).parent
_OLDEST = 70  # for __grid_constant__, and for more than 4 kB of parameters
_MAX_TABLE_BYTES = 32_764 - 64  # the limit on a kernel's parameters, less room for its pointer arguments


@dataclass(frozen=True)
class Kernel:
    source: Path
    name: str
    threads: int
    defines: tuple[str, ...] = ()


def kernels_run_on(device: int) -> bool:
    """False, with one warning, for a GPU that is too old for them."""
    return _new_enough(_capability(device))


@functools.cache
def _capability(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def _new_enough(capability: int) -> bool:
    if capability < _OLDEST:
        warnings.warn(
            f"prune_kit's CUDA kernels need sm_{_OLDEST} or later. On this sm_{capability} GPU, its ops run as plain "
            "PyTorch, which is slower and gives the same results.",
            stacklevel=1,
        )
    return capability >= _OLDEST


@functools.cache
def compile_kernel(kernel: Kernel, arch: str) -> bytes:
    """The kernel's code for a GPU such as "sm_90". Needs no GPU."""
    defines = "".join(f"#define {define}\n" for define in (f"THREADS {kernel.threads}", *kernel.defines))
    text = defines + (SOURCES / "common.cu").read_text("utf-8") + "#line 1\n" + kernel.source.read_text("utf-8")
    try:
        return build(text, kernel.source.name, int(arch.removeprefix("sm_")))
    except Exception as error:
        major = str(torch.version.cuda).partition(".")[0]
        raise RuntimeError(
            f"prune_kit could not build its CUDA kernel {kernel.name} for {arch}. It needs the NVRTC library that "
            f'comes with PyTorch\'s CUDA build, and the package "cuda-bindings=={major}.*". The cause: {error}'
        ) from error


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"prune_kit could not run a CUDA kernel: {result[0].name}")
    return result[-1]


@functools.cache
def _load(kernel: Kernel, device: int) -> tuple[Any, Any, Any]:
    """The driver's module, the device's context and the kernel's function in it."""
    cubin = compile_kernel(kernel, f"sm_{_capability(device)}")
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
