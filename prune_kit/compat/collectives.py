"""Lets one rank replay code that calls collectives. PyTorch has no public way to answer them locally."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Done:
    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    is_completed = wait


def _fill(output: Tensor, source: Tensor) -> None:
    """Repeat `source` as often as it takes."""
    flat = source.flatten()
    output.copy_(flat.repeat(-(-output.numel() // max(len(flat), 1)))[: output.numel()].view(output.shape))


def _reduce(group: Any, tensors: list[Tensor], options: Any = None) -> None:
    if options is None or options.reduceOp == dist.ReduceOp.SUM:
        for tensor in tensors:
            tensor.copy_(tensor * group.size())


def _gather(_: Any, outputs: list[list[Tensor]], inputs: list[Tensor], *__: Any) -> None:
    for parts, source in zip(outputs, inputs):
        for part in parts:
            _fill(part, source)


def _gather_flat(_: Any, output: Tensor, source: Tensor, *__: Any) -> None:
    _fill(output, source)


def _exchange(group: Any, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> None:
    _gather(group, [outputs], [inputs[group.rank()]])


def _scatter(group: Any, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any = None) -> None:
    _exchange(group, outputs, inputs[0])
    _reduce(group, outputs, options)


def _scatter_flat(group: Any, output: Tensor, source: Tensor, options: Any = None) -> None:
    _scatter(group, [output], [list(source.chunk(group.size()))], options)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _refuse(*_: Any, **__: Any) -> None:
    raise RuntimeError("A message between two ranks can't be replayed on one of them.")


# The methods of ProcessGroup, under each name that a version of PyTorch has for them.
_ANSWERS: dict[Callable[..., None], tuple[str, ...]] = {
    _reduce: ("allreduce", "allreduce_coalesced", "reduce"),
    _gather: ("allgather", "gather"),
    _gather_flat: ("_allgather_base", "all_gather_single", "gather_single", "alltoall_base", "all_to_all_single"),
    _exchange: ("alltoall",),
    _scatter: ("reduce_scatter",),
    _scatter_flat: ("_reduce_scatter_base", "reduce_scatter_single"),
    _nothing: ("broadcast", "barrier", "monitored_barrier"),
    _refuse: ("send", "recv", "recv_anysource", "scatter", "allgather_coalesced"),
}


def _answer(group: Any, answer: Callable[..., None], *args: Any, **kwargs: Any) -> _Done:
    with torch.no_grad():
        answer(group, *args, **kwargs)
    return _Done()


@contextmanager
def alone() -> Iterator[None]:
    """Collectives reach no other rank, and answer as if every rank held this one's tensors."""
    with ExitStack() as undo:

        def swap(owner: Any, name: str, value: Any) -> None:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, value)

        if dist.is_available() and dist.is_initialized():
            swap(dist, "broadcast_object_list", _nothing)  # a receiver would unpickle memory that nobody wrote
            for answer, names in _ANSWERS.items():
                for name in names:
                    swap(dist.ProcessGroup, name, partialmethod(_answer, answer))
        yield
