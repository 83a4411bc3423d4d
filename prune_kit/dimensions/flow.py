"""What a tape says of where values go."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable

from torch import Tensor

from prune_kit.graph.tape import OpCall, Tape, Value, substituted
from prune_kit.model.naming import is_within, plain_name

# These count positions, or tell where something lies.
COUNTING = {"arange", "linspace", "cumsum", "tensor", "as_tensor", "new_tensor", "fill"}
LOCATING = {"argmax", "argmin", "max", "min", "topk", "sort", "argsort", "nonzero", "argwhere", "where"}
SCALING = {"mul", "rmul", "imul"}
SUMMING = {"sum", "nansum", "count_nonzero"}
# Their results are in no unit of length, whatever went in.
BOUNDED = {"sigmoid", "softmax", "tanh", "sin", "cos", "layer_norm", "normalize", "gt", "lt", "ge", "le", "eq", "ne"}
LAYERS = ("conv", "linear", "addmm")
INDEXING = {"getitem", "gather", "index_select", "take_along_dim"}


def downstream(tape: Tape, values: Iterable[Value]) -> set[int]:
    """The steps that depend on the `values`."""
    reached, steps = set(values), set()
    for index, step in enumerate(tape.steps):
        if not reached.isdisjoint(step.reads):
            reached.update(step.outputs)
            steps.add(index)
    return steps


def layer_steps(tape: Tape, steps: Iterable[int], outside: Collection[str]) -> list[int]:
    """Those of the `steps` that use a weight of the network, in order."""
    return [
        index
        for index in sorted(steps)
        if tape.steps[index].name.startswith(LAYERS)
        and not any(is_within(name, outside) for name in modules_around(tape, index))
    ]


def modules_around(tape: Tape, step: int) -> list[str]:
    """The modules whose calls contain this step, from the innermost outwards."""
    return [plain_name(call.name) for call in reversed(tape.calls) if call.start <= step < call.stop]


def work(tape: Tape) -> int:
    """The number of values that the layers write. For one model, this falls with its MACs."""
    return sum(math.prod(step.outputs[0].shape) for step in tape.steps if step.name.startswith(LAYERS))


def may_be_pixels(tape: Tape, other: Tape) -> list[bool]:
    """For each output of `tape`, whether it is computed from numbers that follow the size of the image.

    `other` is the same forward at another size. What has passed through a learnt layer since is a feature.
    """
    return _marked(tape, other, _numbers)


def may_be_sums(tape: Tape, other: Tape) -> list[bool]:
    """As `may_be_pixels`, for sums over more terms or fewer than in the `other` run."""

    def terms(step: OpCall) -> str:
        is_sum = step.name in SUMMING and step.reads
        return str(step.reads[0].shape.numel() // max(step.outputs[0].shape.numel(), 1)) if is_sum else ""

    return _marked(tape, other, terms)


def _marked(tape: Tape, other: Tape, numbers: Callable[[OpCall], str]) -> list[bool]:
    known, marked = defaultdict[str, deque[str]](deque), set[Value]()
    for step in other.steps:
        known[step.name].append(numbers(step))
    for step in tape.steps:
        # An op is compared with its own turn in the other run, since a smaller map there may have this one's size.
        theirs = known[step.name].popleft() if known[step.name] else ""
        if step.name in BOUNDED or step.name.startswith(LAYERS):
            continue
        if not marked.isdisjoint(step.reads[:1] if step.name in INDEXING else step.reads):
            marked.update(step.outputs)
        elif numbers(step) != theirs:
            marked.update(value for value in step.outputs if step.name not in LOCATING or not value.is_float)
    return [value in marked for value in tape.outputs]


def _numbers(step: OpCall) -> str:
    """What would differ at another size, if this step brings the size into the values."""

    def plain(item: object) -> object:
        if isinstance(item, Tensor):
            return item.flatten()[-8:].tolist()
        return None if isinstance(item, Value) else item

    if step.name in LOCATING or step.name == "cumsum":
        axis = step.argument(2 if step.name == "topk" else 1, "dim")
        shapes = [value.shape[axis] if type(axis) is int and value.shape else value.shape for value in step.reads[:1]]
        return f"{step.name} {shapes}"
    return f"{step.name} {substituted((step.args, step.kwargs), plain)}" if step.name in COUNTING | SCALING else ""
