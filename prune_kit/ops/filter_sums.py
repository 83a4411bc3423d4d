"""filter_l1: the sums of |w| over R×S for each (K, C) pair of many weights."""

import functools
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, overload

import torch
from torch import Tensor

from prune_kit.ops.filter_plan import KERNEL_DTYPES, SHIPPED, Tiling, plan_filter_l1, tap_stride
from prune_kit.ops.launch import NVIDIA, kernels_run_on

_DTYPES = (*KERNEL_DTYPES, torch.float64)
_dtype_of = attrgetter("dtype")
# The key is all that a plan depends on, addresses included, so a weight that moved can't meet its old plan.
_cached_plan = functools.lru_cache(maxsize=32)(plan_filter_l1)


class FilterSums(Sequence[Tensor]):
    """One [K, C] view of `flat` for each weight. A view costs microseconds, so each is made when asked for.

    Args:
        flat: All the sums, one weight after another.
        shapes: The shape of each weight.

    Example:
        >>> import prune_kit, torch
        >>> sums = prune_kit.filter_l1([torch.ones(4, 2, 3, 3), torch.ones(8, 4, 1, 1)])
        >>> sums[1].shape, sums.flat.shape
        (torch.Size([8, 4]), torch.Size([40]))
    """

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
    """Sum |w| over R×S for each (K, C) pair of each weight, in one kernel launch on an NVIDIA GPU.

    The result is differentiable, and the call traces with `fullgraph=True`.

    Args:
        weights: Float tensors of the shape [K, C, R, S], on one device.
        signed: Sum w instead of |w|.

    Returns:
        A sequence of [K, C] tensors, which are views of its `.flat`. Sums are float32, or float64 if any weight is.

    Raises:
        ValueError: If a weight has another rank, or is on another device.
        TypeError: If `weights` is a single tensor, or a weight's dtype is not supported.

    Example:
        >>> import prune_kit, torch
        >>> prune_kit.filter_l1([-torch.ones(1, 2, 3, 3)])[0]
        tensor([[9., 9.]])
    """
    if isinstance(weights, Tensor):
        raise TypeError("filter_l1 takes a list of weights: for a single one, call filter_l1([weight])")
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


def run_kernel(weights: Sequence[Tensor], signed: bool = False, tiling: Tiling = SHIPPED) -> Tensor:
    # Reading these takes longer than the kernel does, hence map() and no other loop over the weights.
    plan = _cached_plan(
        tuple(map(Tensor.data_ptr, weights)),
        tuple(map(Tensor.size, weights)),
        tuple(map(Tensor.stride, weights)),
        tuple(map(_dtype_of, weights)),
        signed,
        tiling,
    )
    devices = set(map(Tensor.get_device, weights))
    if plan is None or len(devices) != 1:
        if _check(weights) == torch.float64:
            return _reference(weights, signed)
        return run_kernel([w if tap_stride(w.shape, w.stride()) else w.contiguous() for w in weights], signed, tiling)
    if not kernels_run_on(*devices):
        return _reference(weights, signed)
    flat = weights[0].new_empty(plan.pairs, dtype=torch.float32)
    for launch in plan.launches:
        launch(*devices, flat.data_ptr())
    return flat


def _fake(weights: Sequence[Tensor], signed: bool = False) -> Tensor:
    dtype = _check(weights)
    return weights[0].new_empty(sum(w.shape[0] * w.shape[1] for w in weights), dtype=dtype)


def _save(ctx: Any, inputs: tuple[list[Tensor], bool], output: Tensor) -> None:
    weights, ctx.signed = inputs
    ctx.save_for_backward(*weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[list[Tensor] | None, ...]:
    weights = ctx.saved_tensors
    grads = []
    for weight, part in zip(weights, grad.split([w.shape[0] * w.shape[1] for w in weights])):
        slope = torch.ones_like(weight) if ctx.signed else weight.sign()
        grads.append(slope * part.reshape(weight.shape[0], weight.shape[1], 1, 1).to(weight.dtype))
    return grads, *[None] * (len(ctx.needs_input_grad) - 1)  # an argument left at its default may not count


torch.library.define("prune_kit::filter_l1", "(Tensor[] weights, bool signed=False) -> Tensor")
torch.library.impl("prune_kit::filter_l1", "default", _reference)
if NVIDIA:
    torch.library.impl("prune_kit::filter_l1", "cuda", run_kernel)
torch.library.register_fake("prune_kit::filter_l1", _fake)
torch.library.register_autograd("prune_kit::filter_l1", _backward, setup_context=_save)
