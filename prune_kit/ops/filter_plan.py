"""Decide how filter_sums.cu walks each weight. A plan is a pure function of addresses, shapes, strides and dtypes."""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

from prune_kit.ops.launch import SOURCES, Kernel, Launch, ceil_div, table_launches

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # in the order of the source's Dtype
_LAYER = struct.Struct("QQQIIIBB?x")


class Path(IntEnum):
    STREAM = 0
    CHANNEL_QUADS = 1
    STAGED = 2
    PAIRS = 3


class Tiling(NamedTuple):
    threads: int = 256
    stream_loads: int = 4  # 16-byte loads in flight in each thread, for 1×1
    stage_loads: int = 4  # the same for KCRS
    depthwise_pairs: int = 128  # the most pairs in a staged tile of a depthwise weight; 0 stages nothing


SHIPPED = Tiling()


class Plan(NamedTuple):
    launches: list[Launch]
    pairs: int


def tap_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The distance between a pair's taps: 1 in a dense KCRS weight, C in a dense KRSC one, None in any other."""
    _, c, r, s = shape
    if 0 in shape:
        return 1
    for distance, dense in ((1, (c * r * s, r * s, s, 1)), (c, (r * s * c, 1, s * c, c))):
        if all(size == 1 or stride == expected for size, stride, expected in zip(shape, strides, dense)):
            return distance
    return None


def choose_path(pointer: int, shape: Sequence[int], distance: int, itemsize: int, tiling: Tiling) -> tuple[Path, int]:
    """The path for one weight, and the number of pairs that each block takes."""
    taps = shape[2] * shape[3]
    values_per_load = tiling.threads * 16 // itemsize
    if taps and pointer % (4 * itemsize) == 0:
        if taps == 1:
            return Path.STREAM, values_per_load * tiling.stream_loads
        if distance % 4 == 0:
            return Path.CHANNEL_QUADS, 4 * tiling.threads
        fitting = values_per_load * tiling.stage_loads // taps
        if shape[1] == 1:
            fitting = min(fitting, tiling.depthwise_pairs)
        # Multiples of 4 keep every tile's loads aligned, and multiples of 32 make its stores whole lines.
        fitting -= fitting % (32 if fitting >= 32 else 4)
        if distance == 1 and fitting:
            return Path.STAGED, fitting
    return Path.PAIRS, tiling.threads


def plan_filter_l1(
    pointers: Sequence[int],
    shapes: Sequence[Sequence[int]],
    strides: Sequence[Sequence[int]],
    dtypes: Sequence[torch.dtype],
    signed: bool,
    tiling: Tiling = SHIPPED,
) -> Plan | None:
    """None if the kernel can't read one of the weights as it is."""
    entries, total = [], 0
    for pointer, shape, stride, dtype in zip(pointers, shapes, strides, dtypes):
        if dtype not in KERNEL_DTYPES or len(shape) != 4 or (distance := tap_stride(shape, stride)) is None:
            return None
        pairs, taps = shape[0] * shape[1], shape[2] * shape[3]
        if pairs:
            path, tile = choose_path(pointer, shape, distance, dtype.itemsize, tiling)
            layer = _LAYER.pack(pointer, total, pairs, taps, distance, tile, path, KERNEL_DTYPES.index(dtype), signed)
            entries.append((layer, ceil_div(pairs, tile)))
        total += pairs
    present = sum(1 << i for i, dtype in enumerate(KERNEL_DTYPES) if dtype in dtypes)
    defines = (f"STREAM_LOADS {tiling.stream_loads}", f"STAGE_LOADS {tiling.stage_loads}", f"DTYPES {present}")
    kernel = Kernel(SOURCES / "filter_sums.cu", "filter_l1", tiling.threads, defines)
    return Plan(table_launches(kernel, entries), total)
