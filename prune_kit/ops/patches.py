"""im2col: a convolution's input patches as a matrix."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from prune_kit.ops.launch import NVIDIA, SOURCES, Kernel, Launch, ceil_div, kernels_run_on

Pair = int | Sequence[int]
_GEOMETRY = struct.Struct("4Q19I0Q")
_MAX_SHARED_BYTES = 48 * 1024


class Window(NamedTuple):
    """In the order of F.unfold's arguments."""

    kernel_size: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    stride: tuple[int, ...]

    def output_size(self, shape: Sequence[int]) -> list[int]:
        return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in zip(shape[2:], *self)]


class Tiling(NamedTuple):
    staged: bool = True
    threads: int = 256
    store_bytes: int = 16  # written by a thread at once
    channel_bytes: int = 16  # of one pixel, in a tile


SHIPPED = Tiling()


def im2col(
    input: Tensor, kernel_size: Pair, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1, groups: int = 1
) -> Tensor:
    """The patches of an [N, C, H, W] input in any layout, as [N, C×R×S, L]: the values of `F.unfold`.

    A group's rows are consecutive, so `.unflatten(1, (groups, -1))` parts them.

    Args:
        input: The images or feature maps.
        kernel_size: R and S, or one number for both.
        stride: As for a convolution.
        padding: As for a convolution, with zeros.
        dilation: As for a convolution.
        groups: The convolution's number of groups, which must divide C.

    Returns:
        One column for each of the L positions of the kernel.

    Raises:
        ValueError: If the settings don't fit the input's shape.

    Example:
        >>> import prune_kit.ops, torch
        >>> prune_kit.ops.im2col(torch.ones(1, 2, 4, 4), 3).shape
        torch.Size([1, 18, 4])
    """
    pairs = [[value] * 2 if isinstance(value, int) else value for value in (kernel_size, stride, padding, dilation)]
    return torch.ops.prune_kit.im2col.default(input, *pairs, groups)


def _checked_window(
    input: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> Window:
    if input.dim() != 4:
        raise ValueError(f"input has shape {tuple(input.shape)}; im2col needs rank 4, [N, C, H, W]")
    if not input.is_floating_point():
        raise TypeError(f"input is {input.dtype}; im2col needs a floating-point tensor")
    if groups < 1 or input.shape[1] % groups:
        raise ValueError(f"the input's {input.shape[1]} channels don't divide into groups={groups}")
    window = Window(tuple(kernel_size), tuple(dilation), tuple(padding), tuple(stride))
    for name, pair in window._asdict().items():
        least = 0 if name == "padding" else 1
        if len(pair) != 2 or min(pair) < least:
            raise ValueError(f"{name} must be one or two integers of at least {least}, not {pair}")
    if any(size < 1 for size in window.output_size(input.shape)):
        raise ValueError(f"an input of {tuple(input.shape[2:])} pixels is too small for {window}")
    return window


@functools.lru_cache(maxsize=256)
def plan_im2col(shape: Sequence[int], strides: Sequence[int], itemsize: int, window: Window, tiling: Tiling) -> Launch:
    images, channels, height, width = shape
    output_h, output_w = window.output_size(shape)
    positions = output_h * output_w
    if positions >= 2**31:
        raise ValueError(f"im2col takes fewer than 2^31 patches an image, not {positions}")
    vector = math.gcd(positions, max(1, tiling.store_bytes // itemsize))
    # Tiles of equal length, so that the last isn't nearly empty, and of whole sectors.
    vectors = positions // vector
    lanes = min(vectors, 8 * ceil_div(vectors, 8 * ceil_div(vectors, tiling.threads)))
    tile_channels = min(channels, max(1, tiling.channel_bytes // itemsize) * (tiling.threads // lanes))

    output_rows = min(output_h, ceil_div(lanes * vector - 1, output_w) + 1)
    stage_h, stage_w = (
        (outputs - 1) * stride + (size - 1) * dilation + 1
        for outputs, size, dilation, _, stride in zip((output_rows, output_w), *window)
    )
    stage_plane = stage_h * stage_w | 1  # odd, so that the channels of a pixel fall in different banks
    fitting = _MAX_SHARED_BYTES // (stage_plane * itemsize)
    staged = tiling.staged and fitting > 0
    if staged and fitting < tile_channels:
        tile_channels = 1 << (fitting.bit_length() - 1)

    tiles = (ceil_div(channels, tile_channels), ceil_div(vectors, lanes))
    sizes = (channels, height, width, *window.kernel_size, *window.stride, *window.padding, *window.dilation)
    stage = (stage_w, stage_plane) if staged else (0, 0)
    geometry = _GEOMETRY.pack(*strides, *sizes, output_w, positions, lanes, tile_channels, *tiles, *stage)
    defines = (f"ELEMENT u{8 * itemsize}", f"VECTOR {vector}", f"STAGED {int(staged)}")
    kernel = Kernel(SOURCES / "patches.cu", "im2col", tiling.threads, defines)
    return Launch(kernel, images * math.prod(tiles), geometry, tile_channels * stage[1] * itemsize)


def _empty_output(input: Tensor, window: Window) -> Tensor:
    rows = input.shape[1] * math.prod(window.kernel_size)
    return input.new_empty(input.shape[0], rows, math.prod(window.output_size(input.shape)))


def run_kernel(input: Tensor, *options: Any, tiling: Tiling = SHIPPED) -> Tensor:
    if not kernels_run_on(input.get_device()):
        return _reference(input, *options)
    window = _checked_window(input, *options)
    output = _empty_output(input, window)
    if output.numel():
        launch = plan_im2col(input.shape, input.stride(), input.itemsize, window, tiling)
        launch(input.get_device(), input.data_ptr(), output.data_ptr())
    return output


def _reference(input: Tensor, *options: Any) -> Tensor:
    window = _checked_window(input, *options)
    return F.unfold(input, *window)


def _fake(input: Tensor, *options: Any) -> Tensor:
    return _empty_output(input, _checked_window(input, *options))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.size, ctx.window = inputs[0].shape[2:], _checked_window(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return F.fold(grad, ctx.size, *ctx.window), *[None] * (len(ctx.needs_input_grad) - 1)


torch.library.define(
    "prune_kit::im2col",
    "(Tensor input, int[2] kernel_size, int[2] stride=1, int[2] padding=0, int[2] dilation=1, int groups=1) -> Tensor",
)
torch.library.impl("prune_kit::im2col", "default", _reference)
if NVIDIA:
    torch.library.impl("prune_kit::im2col", "cuda", run_kernel)
torch.library.register_fake("prune_kit::im2col", _fake)
torch.library.register_autograd("prune_kit::im2col", _backward, setup_context=_save)
