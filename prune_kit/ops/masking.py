"""apply_masks_: store zeros in many tensors wherever their keep-masks are False."""

import struct
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.ops.launch import NVIDIA, SOURCES, Kernel, Launch, ceil_div, kernels_run_on, table_launches

_THREADS, _VALUES_PER_THREAD = 256, 16


def apply_masks_(tensors: Sequence[Tensor], masks: Sequence[Tensor]) -> None:
    """Store 0 in each tensor where its mask is False, in one kernel launch on an NVIDIA GPU.

    A mask is bool, has its tensor's rank and broadcasts to it. A tensor may appear more than once.

    Args:
        tensors: The tensors to change in place.
        masks: A mask for each tensor, True where a value stays.

    Raises:
        ValueError: If a mask doesn't fit its tensor.

    Example:
        >>> import prune_kit.ops, torch
        >>> weight = torch.ones(2)
        >>> prune_kit.ops.apply_masks_([weight], [torch.tensor([True, False])])
        >>> weight
        tensor([1., 0.])
    """
    if tensors or masks:
        _op(list(tensors), list(masks))


class MaskApplier:
    """`apply_masks_` on the same tensors again and again, at a fraction of the host's time.

    The masks' contents may change in place between calls. A tensor may get new storage, as after `model.to()`.

    Args:
        tensors: The tensors to change in place.
        masks: A mask for each tensor, True where a value stays.

    Raises:
        ValueError: If a mask doesn't fit its tensor.

    Example:
        >>> import prune_kit.ops, torch
        >>> weight = torch.ones(2)
        >>> prune_kit.ops.MaskApplier([weight], [torch.tensor([True, False])])()
        >>> weight
        tensor([1., 0.])
    """

    def __init__(self, tensors: Sequence[Tensor], masks: Sequence[Tensor]) -> None:
        _check_masks(tensors, masks)
        self._tensors = list(tensors)
        self._masks = [mask.detach() for mask in masks]  # aliases of our own, whose storage nobody can swap
        self._distinct = list({id(tensor): tensor for tensor in tensors}.values())
        self._launches: list[Launch] = []
        self._pointers: list[int] = []
        self._storages: list[weakref.ref] = []
        self._freed: list[weakref.ref] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return MaskApplier, (self._tensors, self._masks)  # a copy must not inherit the addresses

    def __call__(self) -> None:
        if not torch.compiler.is_compiling() and (self._plan_holds() or self._plan()):
            for launch in self._launches:
                launch(self._distinct[0].get_device())
            torch.autograd.graph.increment_version(self._distinct)
            return
        for device in dict.fromkeys(tensor.device for tensor in self._distinct):
            here = [i for i, tensor in enumerate(self._tensors) if tensor.device == device]
            apply_masks_([self._tensors[i] for i in here], [self._masks[i].to(device) for i in here])

    def _plan_holds(self) -> bool:
        # A freed address can come back with another dtype or layout. While no storage has been freed it can't, so
        # addresses are all that must be compared.
        return bool(self._launches) and not self._freed and list(map(Tensor.data_ptr, self._distinct)) == self._pointers

    def _plan(self) -> bool:
        self._launches = []
        everything = self._distinct + self._masks
        if not all(map(_kernel_takes, everything)) or len({tensor.device for tensor in everything}) != 1:
            return False
        _check_masks(self._tensors, self._masks)
        self._freed = []
        self._storages = [weakref.ref(tensor.untyped_storage(), self._freed.append) for tensor in self._distinct]
        self._pointers = [tensor.data_ptr() for tensor in self._distinct]
        self._launches = plan_masks(self._tensors, self._masks)
        return True


def _kernel_takes(tensor: Tensor) -> bool:
    return NVIDIA and tensor.is_cuda and type(tensor) in (Tensor, nn.Parameter) and kernels_run_on(tensor.get_device())


def _check_masks(tensors: Sequence[Tensor], masks: Sequence[Tensor]) -> None:
    if len(tensors) != len(masks):
        raise ValueError(f"each tensor needs one mask, but there are {len(tensors)} tensors and {len(masks)} masks")
    for i, (tensor, mask) in enumerate(zip(tensors, masks)):
        if tensor.is_complex():
            raise TypeError(f"tensors[{i}] is {tensor.dtype}; only real tensors can be masked")
        if mask.dtype != torch.bool:
            raise TypeError(f"masks[{i}] is {mask.dtype}; a mask must be bool")
        if mask.dim() != tensor.dim() or any(m != 1 and m != size for m, size in zip(mask.shape, tensor.shape)):
            raise ValueError(
                f"masks[{i}] has shape {tuple(mask.shape)}; it must have the rank of its tensor, "
                f"{tuple(tensor.shape)}, and broadcast to it"
            )


def _check(tensors: Sequence[Tensor], masks: Sequence[Tensor]) -> None:
    _check_masks(tensors, masks)
    for name, group in (("tensors", tensors), ("masks", masks)):
        for i, tensor in enumerate(group):
            if tensor.device != tensors[0].device:
                raise ValueError(f"{name}[{i}] is on {tensor.device}, but tensors[0] is on {tensors[0].device}")


def merged_dims(tensor: Tensor, mask: Tensor) -> list[tuple[int, int, int]]:
    """(size, stride, mask stride) from the innermost dimension out, with neighbours that act as one merged."""
    mask_strides = [stride if size > 1 else 0 for size, stride in zip(mask.shape, mask.stride())]
    dims: list[tuple[int, int, int]] = []
    for stride, size, mask_stride in sorted(zip(tensor.stride(), tensor.shape, mask_strides)):
        if size == 1:
            continue
        if dims and (stride, mask_stride) == (dims[-1][0] * dims[-1][1], dims[-1][0] * dims[-1][2]):
            dims[-1] = (dims[-1][0] * size, *dims[-1][1:])
        else:
            dims.append((size, stride, mask_stride))
    return dims or [(1, 0, 0)]


def plan_masks(tensors: Sequence[Tensor], masks: Sequence[Tensor]) -> list[Launch]:
    work = [(tensor, mask, merged_dims(tensor, mask)) for tensor, mask in zip(tensors, masks) if tensor.numel()]
    if not work:
        return []
    rank = max(len(dims) for _, _, dims in work)
    # Division dominates the kernel, and takes several times as long in 64 bits.
    reach = max(max(t.numel(), *(size * max(strides) for size, *strides in dims)) for t, _, dims in work)
    index, code = ("u32", "I") if reach * rank < 2**31 else ("u64", "Q")
    entry = struct.Struct(f"QQ{2 + 3 * rank}{code}0Q")
    entries = []
    for tensor, mask, dims in work:
        sizes, strides, mask_strides = zip(*dims, *[(1, 0, 0)] * (rank - len(dims)))
        head = (tensor.data_ptr(), mask.data_ptr(), tensor.numel(), tensor.itemsize)
        blocks = ceil_div(tensor.numel(), _THREADS * _VALUES_PER_THREAD)
        entries.append((entry.pack(*head, *sizes, *strides, *mask_strides), blocks))
    defines = (f"RANK {rank}", f"INDEX {index}", f"VALUES_PER_THREAD {_VALUES_PER_THREAD}")
    return table_launches(Kernel(SOURCES / "masking.cu", "apply_masks", _THREADS, defines), entries)


@torch.library.custom_op("prune_kit::apply_masks_", mutates_args=["tensors"])
def _op(tensors: list[Tensor], masks: list[Tensor]) -> None:
    _reference(tensors, masks)


def _reference(tensors: list[Tensor], masks: list[Tensor]) -> None:
    _check(tensors, masks)
    for tensor, mask in zip(tensors, masks):
        tensor.masked_fill_(~mask, 0)


def _run_kernel(tensors: list[Tensor], masks: list[Tensor]) -> None:
    _check(tensors, masks)
    if not kernels_run_on(tensors[0].get_device()):
        _reference(tensors, masks)
        return
    for launch in plan_masks(tensors, masks):
        launch(tensors[0].get_device())


_op.register_fake(_check)
if NVIDIA:
    _op.register_kernel("cuda", _run_kernel)
