"""filter_l1: the sums of |w| over R×S for each (K, C) pair of many weights."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class FilterSums(Sequence[Tensor]):
    """One [K, C] view of `flat` for each weight. A view costs microseconds, so each is made when asked for."""

    def __init__(self, flat: Tensor, shapes: Sequence[Sequence[int]]) -> None:
        self.flat = flat
        self._shapes = shapes
        self._starts = [0]

    def __len__(self) -> int:
        return len(self._shapes)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} weights")
        index %= len(self)
        for shape in self._shapes[len(self._starts) - 1 : index + 1]:
            self._starts.append(self._starts[-1] + shape[0] * shape[1])
        shape = self._shapes[index]
        return self.flat[self._starts[index] : self._starts[index + 1]].view(shape[0], shape[1])


def filter_l1(weights: Iterable[Tensor], *, signed: bool = False) -> FilterSums:
    """Sum |w| (or w, if `signed`) over R×S for each [K, C, R, S] weight."""
    weights = list(weights)
    return FilterSums(torch.ops.prune_kit.filter_l1.default(weights, signed), [w.shape for w in weights])


def _check(weights: Sequence[Tensor]) -> torch.dtype:
    if not weights:
        raise ValueError("filter_l1 needs at least one weight")
    for i, weight in enumerate(weights):
        if weight.dim() != 4:
            raise ValueError(f"weights[{i}] has shape {tuple(weight.shape)}; filter_l1 needs rank 4, [K, C, R, S]")
        if weight.dtype not in _DTYPES:
            raise TypeError(f"weights[{i}] is {weight.dtype}; filter_l1 needs float32, float16, bfloat16 or float64")
        if weight.device != weights[0].device:
            raise ValueError(f"weights[{i}] is on {weight.device}, but weights[0] is on {weights[0].device}")
    return torch.float64 if any(w.dtype == torch.float64 for w in weights) else torch.float32


def _reference(weights: Sequence[Tensor], signed: bool = False) -> Tensor:
    dtype = _check(weights)
    return torch.cat([(w if signed else w.abs()).sum((2, 3), dtype=dtype).flatten() for w in weights])


def _fake(weights: Sequence[Tensor], signed: bool = False) -> Tensor:
    dtype = _check(weights)
    return weights[0].new_empty(sum(w.shape[0] * w.shape[1] for w in weights), dtype=dtype)


def _save(ctx: Any, inputs: tuple[list[Tensor], bool], output: Tensor) -> None:
    weights, ctx.signed = inputs
    ctx.save_for_backward(*weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[list[Tensor], None]:
    weights = ctx.saved_tensors
    grads = []
    for weight, part in zip(weights, grad.split([w.shape[0] * w.shape[1] for w in weights])):
        slope = torch.ones_like(weight) if ctx.signed else weight.sign()
        grads.append(slope * part.reshape(weight.shape[0], weight.shape[1], 1, 1).to(weight.dtype))
    return grads, None


torch.library.define("prune_kit::filter_l1", "(Tensor[] weights, bool signed=False) -> Tensor")
torch.library.impl("prune_kit::filter_l1", "default", _reference)
torch.library.register_fake("prune_kit::filter_l1", _fake)
torch.library.register_autograd("prune_kit::filter_l1", _backward, setup_context=_save)
