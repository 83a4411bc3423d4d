"""Watching what goes into and comes out of a model's convs and matrix products."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prune_kit.calibration.batches import blaming_the_batch
from prune_kit.graph.call import op_name
from prune_kit.graph.layer_rules import CONVS
from prune_kit.graph.opening import OpenMode
from prune_kit.model.example import Example
from prune_kit.model.layers import Layer
from prune_kit.model.naming import named_tensors
from prune_kit.model.padding import Padding
from prune_kit.ops import im2col

CHUNK_VALUES = 2**25  # patches in memory at a time: 128 MiB
CONV_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
PRODUCTS = {"matmul": 2, "mm": 2, "addmm": 3}  # their arguments, of which the last is an [inputs, outputs] weight


@dataclass(frozen=True)
class LayerCall:
    """One run of a layer. Its tensors are valid only until the forward goes on."""

    weight: str
    op: Callable[..., Tensor]
    arguments: dict[str, Any]
    output: Tensor
    padding: Padding

    @classmethod
    def of(
        cls, weight: str, op: Callable[..., Tensor], args: Any, kwargs: Any, output: Tensor, padding: Padding
    ) -> LayerCall:
        arguments = dict(zip(CONV_ARGUMENTS, args)) | (kwargs or {})
        if op_name(op) in PRODUCTS:  # as the linear layer that it is
            *bias, source, matrix = args
            op, arguments = F.linear, {"input": source, "weight": matrix.T, "bias": next(iter(bias), None)}
        return cls(weight, op, arguments, output, padding)

    @cached_property
    def _real_rows(self) -> Tensor | None:
        positions = self.output.movedim(1 - self.arguments["weight"].ndim, -1).shape[:-1]
        return self.padding.rows(positions, self.output.device)

    @property
    def rows(self) -> int:
        """The positions of the output that aren't padding."""
        return self.output.numel() // len(self.arguments["weight"]) if self._real_rows is None else len(self._real_rows)

    def with_weight(self, weight: Tensor, bias: Tensor) -> Tensor:
        """What the layer would give with another weight, [outputs, inputs, ...], and bias."""
        return self.op(**self.arguments | {"input": self.arguments["input"].detach(), "weight": weight, "bias": bias})

    def patches(self, channels: Tensor | None = None, rows: Tensor | None = None) -> Iterator[Tensor]:
        """The `rows` of X in `output = X Wᵀ`, in chunks of [groups, inputs, rows], over the given input channels."""
        if rows is not None:
            yield from self._patches_at(rows if self._real_rows is None else self._real_rows[rows], channels)
            return
        start, real = 0, self._real_rows
        for chunk in self._all_patches(channels):
            stop = start + chunk.shape[2]
            yield chunk if real is None else chunk[:, :, real[(real >= start) & (real < stop)] - start]
            start = stop

    def _source(self) -> tuple[Tensor, torch.Size]:
        """The input as [samples, channels, ...], and the size of the kernel."""
        source, kernel = self.arguments["input"].float(), self.arguments["weight"].shape[2:]
        if not kernel:
            return source.reshape(-1, source.shape[-1]), kernel
        return source[None] if source.ndim == len(kernel) + 1 else source, kernel

    def _window(self, kernel: torch.Size) -> tuple[tuple[int, ...], tuple[int, ...], list[tuple[int, int]]]:
        """For each axis, the stride, the dilation, and the padding before and after."""
        stride, dilation = (_each_axis(self.arguments.get(key, 1), len(kernel)) for key in ("stride", "dilation"))
        if (padding := self.arguments.get("padding", 0)) == "same":
            spans = [step * (size - 1) for step, size in zip(dilation, kernel)]
            return stride, dilation, [(span // 2, span - span // 2) for span in spans]
        return (
            stride,
            dilation,
            [(size, size) for size in _each_axis(0 if padding == "valid" else padding, len(kernel))],
        )

    def _patches_at(self, positions: Tensor, channels: Tensor | None) -> Iterator[Tensor]:
        """Picked from a view of the input, since an early layer's patches would be its largest tensor by far."""
        windows, kernel = self._source()
        if kernel:
            stride, dilation, padding = self._window(kernel)
            windows = _padded(windows, padding)
            for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation), 2):
                windows = windows.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
            windows = windows.movedim(1, 1 + len(kernel))  # [samples, *positions, channels, *kernel]
        places, each = windows.shape[: 1 + len(kernel)], windows.shape[1 + len(kernel) :].numel()
        for some in positions.split(max(1, CHUNK_VALUES // each)):
            chunk = windows[torch.unravel_index(some, places)]
            chunk = chunk if channels is None else chunk.index_select(1, channels)
            yield chunk.reshape(len(some), self.arguments.get("groups", 1), -1).permute(1, 2, 0)

    def _all_patches(self, channels: Tensor | None) -> Iterator[Tensor]:
        source, kernel = self._source()
        each = self.output.numel() // max(len(source), 1) // len(self.arguments["weight"])
        size = each * self.arguments["weight"][0].numel() * self.arguments.get("groups", 1)
        for chunk in source.split(max(1, CHUNK_VALUES // max(size, 1))):
            chunk = chunk if channels is None else chunk.index_select(1, channels)
            columns = self._unfold(chunk, kernel).transpose(0, 1) if kernel else chunk.T
            yield columns.reshape(self.arguments.get("groups", 1), len(columns) // self.arguments.get("groups", 1), -1)

    def _unfold(self, source: Tensor, kernel: torch.Size) -> Tensor:
        rank, (stride, dilation, sides) = len(kernel), self._window(kernel)
        if any(before != after for before, after in sides):
            source, sides = _padded(source, sides), [(0, 0)] * rank
        padding = tuple(before for before, _ in sides)
        if rank == 1:
            return im2col(source[:, :, None], (1, *kernel), (1, *stride), (0, *padding), (1, *dilation))
        if rank == 2:
            return im2col(source, tuple(kernel), stride, padding, dilation)
        # Depth windows become channels, and depth positions become samples.
        windows = F.pad(source, (0, 0, 0, 0, padding[0], padding[0])).unfold(
            2, dilation[0] * (kernel[0] - 1) + 1, stride[0]
        )
        planes = windows[..., :: dilation[0]].permute(0, 2, 1, 5, 3, 4).flatten(2, 3).flatten(0, 1)
        columns = im2col(planes, tuple(kernel[1:]), stride[1:], padding[1:], dilation[1:])
        return columns.unflatten(0, (len(source), -1)).transpose(1, 2).flatten(2)

    def as_rows(self, result: Tensor) -> Tensor:
        """A tensor shaped like the output, as [groups, outputs, rows] in the order of `patches`."""
        groups, weight = self.arguments.get("groups", 1), self.arguments["weight"]
        rows = result.float().movedim(1 - weight.ndim, 0).reshape(groups, len(weight) // groups, -1)
        return rows if self._real_rows is None else rows[:, :, self._real_rows]


def _padded(source: Tensor, padding: Sequence[tuple[int, int]]) -> Tensor:
    return F.pad(source, [side for sides in reversed(padding) for side in sides]) if any(map(any, padding)) else source


def _each_axis(value: int | Iterable[int], rank: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * (rank // len(values))


def weight_argument(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The weight of a call of the op `name`, or None unless that is an op that `LayerCall` can describe."""
    if name in CONVS or name == "linear":
        return args[1] if len(args) > 1 else kwargs["weight"]
    return args[-1] if len(args) == PRODUCTS.get(name) and not kwargs else None


def bias_argument(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name in PRODUCTS:
        return args[0] if name == "addmm" else None
    return args[2] if len(args) > 2 else kwargs.get("bias")


def uses_as_stored(name: str, layer: Layer) -> bool:
    """A tied weight may also run the other way round, and those calls say nothing about the layer."""
    return layer.flipped if name in PRODUCTS else not layer.transposed


class LayerWatcher(OpenMode):
    """Calls a watcher with each run of these layers of `model`. A tensor that it returns replaces the output."""

    def __init__(self, model: nn.Module, layers: Iterable[Layer]) -> None:
        super().__init__()
        tensors = named_tensors(model)
        self._model, self._layers = model, WeakIdKeyDictionary({tensors[layer.weight]: layer for layer in layers})

    def run(self, call: Example, watcher: Callable[[LayerCall], Tensor | None], *, gradients: bool = False) -> Any:
        self._watcher, self._padding = watcher, Padding(call, self._model)

        def watched(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            with torch.set_grad_enabled(gradients), self:
                return call.call(model, *args, **kwargs)

        with blaming_the_batch():
            return Example(call.args, call.kwargs, watched).run(self._model)

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output, name = func(*args, **kwargs), op_name(func)
        if name == "weight_norm" and (normed := self._layers.get(args[0])) and normed.magnitude:
            self._layers[output] = normed
        weight = weight_argument(name, args, kwargs)
        layer = self._layers.get(weight) if isinstance(weight, Tensor) else None
        if layer is None or not uses_as_stored(name, layer) or not output.numel():
            return output
        changed = self._watcher(LayerCall.of(layer.weight, func, args, kwargs, output, self._padding))
        return output if changed is None else changed
