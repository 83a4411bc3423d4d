"""Watching what goes into and comes out of a model's conv and linear ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prune_kit.graph.call import op_name
from prune_kit.graph.layer_rules import CONVS
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.naming import named_tensors
from prune_kit.ops import im2col

# After one of these, the rows of a pruned model no longer pair up with those of the original, as in a detector's head.
SELECTIONS = {"topk", "sort", "argsort", "nonzero", "masked_select", "unique", "multinomial", "torchvision.nms"}
CHUNK_VALUES = 2**25  # patches in memory at a time: 128 MiB
CONV_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


@dataclass(frozen=True)
class LayerCall:
    """One run of a layer. Its tensors are valid only until the forward goes on."""

    weight: str
    op: Callable[..., Tensor]
    arguments: dict[str, Any]
    output: Tensor
    after_selection: bool

    def patches(self, channels: Tensor | None = None) -> Iterator[Tensor]:
        """The rows of X in `output = X Wᵀ`, in chunks of [groups, inputs, rows], over the given input channels."""
        source, kernel = self.arguments["input"].float(), self.arguments["weight"].shape[2:]
        if not kernel:
            source = source.reshape(-1, source.shape[-1])
        elif source.ndim == len(kernel) + 1:
            source = source[None]
        each = self.output.numel() // max(len(source), 1) // len(self.arguments["weight"])
        size = each * self.arguments["weight"][0].numel() * self.arguments.get("groups", 1)
        for chunk in source.split(max(1, CHUNK_VALUES // max(size, 1))):
            chunk = chunk if channels is None else chunk.index_select(1, channels)
            columns = self._unfold(chunk, kernel).transpose(0, 1) if kernel else chunk.T
            yield columns.reshape(self.arguments.get("groups", 1), len(columns) // self.arguments.get("groups", 1), -1)

    def _unfold(self, source: Tensor, kernel: torch.Size) -> Tensor:
        rank = len(kernel)
        stride, dilation = (_each_axis(self.arguments.get(key, 1), rank) for key in ("stride", "dilation"))
        padding = self.arguments.get("padding", 0)
        if padding == "same":
            spans = [step * (size - 1) for step, size in zip(dilation, kernel)]
            source = F.pad(source, [side for span in reversed(spans) for side in (span // 2, span - span // 2)])
        padding = _each_axis(0 if isinstance(padding, str) else padding, rank)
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
        return result.float().movedim(1 - weight.ndim, 0).reshape(groups, len(weight) // groups, -1)


def _each_axis(value: int | Iterable[int], rank: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * (rank // len(values))


class Enough(BaseException):
    """Raised by a watcher to end the forward early."""


class LayerWatcher(TorchFunctionMode):
    """Calls a watcher with each run of the named weights of `model`."""

    def __init__(self, model: nn.Module, weights: Iterable[str]) -> None:
        super().__init__()
        tensors = named_tensors(model)
        self._model, self._names = model, {id(tensors[name]): name for name in weights}

    def run(self, call: Example, watcher: Callable[[LayerCall], None]) -> None:
        self._watcher, self._after_selection = watcher, False

        def watched(model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            with self, suppress(Enough):
                call.call(model, *args, **kwargs)

        try:
            Example(call.args, call.kwargs, watched).run(self._model)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the user's forward can raise anything
            raise ValueError(f"The model does not run on a calibration batch: {first_line(error)}") from error

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        name = op_name(func)
        self._after_selection |= name in SELECTIONS
        if name in CONVS or name == "linear":
            arguments = dict(zip(CONV_ARGUMENTS, args)) | (kwargs or {})
            if (weight := self._names.get(id(arguments["weight"]))) and output.numel():
                self._watcher(LayerCall(weight, func, arguments, output, self._after_selection))
        return output
