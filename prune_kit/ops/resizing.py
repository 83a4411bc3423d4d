"""resize: the smaller image that a model works on.

For images of few colours, PyTorch's kernel has a thread walk the whole batch, and copies channels_last twice. That
takes a good part of what the smaller image saves.
"""

import functools
import math
import struct
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from prune_kit.compat.pytorch import is_transformed
from prune_kit.ops.launch import NVIDIA, SOURCES, Kernel, Launch, ceil_div, kernels_run_on

THREADS = 256
SHARED_BYTES = 32 * 1024  # for the rows of one block. Seven such blocks fit on a multiprocessor.
BAND_ROWS = 16  # that a thread walks down
_IMAGES, _PLANES = struct.Struct("4Q8I"), struct.Struct("7I")
_ELEMENTS = {torch.float32: "FLOAT32", torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16"}


def resize(images: Tensor, size: Sequence[int]) -> Tensor:
    """A bilinear `F.interpolate`. Whatever traces it meets that function, so an export stands alone."""
    if torch.compiler.is_compiling() or not (NVIDIA and images.is_cuda and _suits_the_kernel(images)):
        return F.interpolate(images, list(size), mode="bilinear")
    layout = torch.channels_last if images.stride(1) < images.stride(3) else torch.contiguous_format
    output = torch.empty((*images.shape[:2], *size), dtype=images.dtype, device=images.device, memory_format=layout)
    is_dense = images.is_contiguous(memory_format=layout) and not images.data_ptr() % 16
    launch = plan_resize_rows(images.shape, tuple(size), layout, images.dtype) if is_dense else None
    launch = launch or plan_resize(images.shape, images.stride(), tuple(size), layout, images.dtype)
    launch(images.get_device(), images.data_ptr(), output.data_ptr())
    return output


def _suits_the_kernel(images: Tensor) -> bool:
    is_watched = torch.jit.is_tracing() or torch.overrides.has_torch_function((images,)) or is_transformed()
    if is_watched or type(images) is not Tensor or (images.requires_grad and torch.is_grad_enabled()):
        return False
    reach = max(size * stride for size, stride in zip(images.shape[1:], images.stride()[1:]))  # offsets have 32 bits
    return images.dtype in _ELEMENTS and images.numel() > 0 and reach < 2**31 and kernels_run_on(images.get_device())


@functools.lru_cache(maxsize=64)
def plan_resize(
    shape: Sequence[int], strides: Sequence[int], size: Sequence[int], layout: torch.memory_format, dtype: torch.dtype
) -> Launch:
    channels = shape[1] if layout == torch.channels_last else 1
    stored, bands = math.gcd(size[1] * channels, 16 // dtype.itemsize), ceil_div(size[0], BAND_ROWS)
    threads = shape[0] * shape[1] * bands * size[1] // stored
    defines = _ELEMENTS[dtype], f"CHANNELS {channels}", f"STORED {stored}"
    images = _IMAGES.pack(*strides, shape[1] // channels, *shape[2:], *size, BAND_ROWS, bands, threads)
    return Launch(Kernel(SOURCES / "resizing.cu", "resize", THREADS, defines), ceil_div(threads, THREADS), images)


@functools.lru_cache(maxsize=64)
def plan_resize_rows(
    shape: Sequence[int], size: Sequence[int], layout: torch.memory_format, dtype: torch.dtype
) -> Launch | None:
    """For dense images. None unless they shrink, and their rows suit the wide loads and fit in shared memory."""
    channels = shape[1] if layout == torch.channels_last else 1
    length, (pairs, odd) = shape[3] * channels, divmod(size[1] * channels, 2)
    if size[0] > shape[2] or length * dtype.itemsize % 16 or odd or 4 * length > SHARED_BYTES:
        return None
    blocks = ceil_div(size[0], SHARED_BYTES // (4 * length))
    rows, groups = ceil_div(size[0], blocks), max(THREADS // pairs, 1)
    kernel = Kernel(SOURCES / "resizing.cu", "resize_rows", THREADS, (_ELEMENTS[dtype], f"CHANNELS {channels}"))
    planes = _PLANES.pack(*shape[2:], *size, rows, groups, blocks)
    return Launch(kernel, shape[0] * shape[1] // channels * blocks, planes, 4 * length * rows)
