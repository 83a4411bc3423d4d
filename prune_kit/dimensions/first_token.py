"""The last layers of a transformer whose output reads only its class token need no other token."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.dimensions.dimension import Dimension, Level, Specimen, Summary
from prune_kit.dimensions.flow import modules_around
from prune_kit.graph.tape import OpCall, Tape, Value
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example, training_calls
from prune_kit.model.naming import is_within, named_modules, named_tensors, plain_name, relative_name
from prune_kit.model.nested import tensors_in
from prune_kit.surgery.edits import ReadFirstToken
from prune_kit.surgery.equivalence import plan_fault, training_shapes
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.tokens import FirstTokenReader, count_sequences
from prune_kit.surgery.wrapping import wrapper_of


class FirstTokenOnly(Dimension):
    """Runs the layers after the last attention on the first token alone. Its only level is True."""

    option, key, state_key = "blocks", "first_token", "first_token"
    is_free = True

    def __init__(self, specimen: Specimen) -> None:
        model, example, tape = specimen.model, specimen.example, specimen.tape
        found = _find_modules(model, example, tape, specimen.ignored)
        edit = _proven_edit(model, example, tape, found) if found else None
        self.modules, self._plan = (found, Plan((edit,))) if edit else ([], Plan())

    @property
    def deepest(self) -> Level:
        return True if self.modules else None

    def plan(self, level: Level) -> Plan:
        return self._plan

    def from_state(self, saved: Any, applied: Plan) -> Level:
        if not self.modules:
            raise LookupError("the last layers' tokens")
        return True

    def summary(self, level: Level, removed: Collection[str]) -> Any:
        return [name for name in self.modules if not is_within(name, removed)] if level else None

    def phrase(self, level: Level) -> str:
        return "last layers on the first token"

    @staticmethod
    def describe(summary: Summary) -> str | None:
        return f"The outputs need only the first token of {', '.join(summary)}, so the others are skipped."


def _find_modules(model: nn.Module, example: Example, tape: Tape, ignored: Collection[str]) -> list[str]:
    """The outermost modules that give the same result on the first token of their [N, tokens, width] input alone."""
    modules, runs, found = named_modules(model), Counter(call.name for call in tape.calls), list[str]()
    for call in reversed(tape.calls):
        name, tokens = plain_name(call.name), next(iter(call.inputs), None)
        own = [f"{name}.{key}" for key in named_tensors(modules[name])]
        if not (own and tokens) or is_within(name, example.outside) or tokens.shape[1:-1].numel() == 1:
            continue
        # PyTorch's attention answers each query by itself, whatever it does to the keys.
        start = call.stop if isinstance(modules[name], nn.MultiheadAttention) else call.start
        if len(tokens.shape) != 3 or runs[call.name] > 1 or not _always_ends_in_first(tape, start, tokens):
            break
        if _reads_others(scratch_copy(model), [name], [example]):
            break
        # A module that drops the other tokens itself has nothing to skip.
        if _has_all(call.result, tokens) and not any(tensor in ignored for tensor in own):
            found = [name, *(inner for inner in found if not is_within(inner, [name]))]
    return found


def _proven_edit(model: nn.Module, example: Example, tape: Tape, found: Sequence[str]) -> ReadFirstToken | None:
    training, _ = training_calls(example, in_training := scratch_copy(model))
    if _reads_others(in_training, found, training) or not (edit := _reader(model, [example, *training], tape, found)):
        return None
    return None if plan_fault(model, Plan((edit,)), lambda _: None, example, training) else edit


def _reader(model: nn.Module, calls: Sequence[Example], tape: Tape, found: Sequence[str]) -> ReadFirstToken | None:
    """On the innermost module around them that returns none of the other tokens. The first call is in eval mode."""
    first = next(call for call in tape.calls if plain_name(call.name) == found[0])
    tokens = next(filter(None, first.inputs)).shape[:2]
    around = [name for name in modules_around(tape, first.start) if all(is_within(one, [name]) for one in found)]
    modules, outputs = named_modules(trial := scratch_copy(model)), defaultdict(list)
    for name in around:
        modules[name].register_forward_hook(lambda _, __, output, name=name: outputs[name].append(output))
    calls[0].run(trial)
    readers = [name for name in around if not any(one.shape[:2] == tokens for one in _sequences(outputs[name]))]
    training_shapes(trial, list(calls[1:]))
    for name in (name for name in readers if name not in found):
        earlier = wrapper_of(modules[name], FirstTokenReader)
        inside = (*(earlier.modules if earlier else ()), *(str(relative_name(one, name)) for one in found))
        return ReadFirstToken(name, inside, max(map(count_sequences, outputs[name])))
    return None


def _sequences(outputs: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(outputs) if tensor.ndim > 2]


def _has_all(value: Value | None, tokens: Value) -> bool:
    return value is not None and len(value.shape) == 3 and value.shape[:2] == tokens.shape[:2]


def _always_ends_in_first(tape: Tape, start: int, tokens: Value) -> bool:
    """Whether each op from `start` on hands all the tokens on, or takes the first by its number.

    No trial shows that. An index, a mask or a stride may pick the first token of this input and others of the next.
    """
    for step in tape.steps[start:]:
        is_unused_view = step.aliases and not step.writes and not any(map(tape.readers.get, step.outputs))
        if is_unused_view or not any(_has_all(value, tokens) for value in step.reads):
            continue
        if not all(value.is_float for value in (*step.reads, *step.outputs)):
            return False
        if not (_has_all(step.outputs[0], tokens) or _takes_first(step)):
            return False
    return True


def _takes_first(step: OpCall) -> bool:
    if step.name == "getitem" and isinstance(index := step.args[1], tuple):
        return index[:2] in [(slice(None), first) for first in (0, slice(1), slice(0, 1))] or index[:-1] == (..., 0)
    place = step.argument(1, "dim"), step.argument(2, "index", step.kwargs.get("start"))
    return step.name in ("select", "narrow") and place in ((1, 0), (-2, 0))


def _reads_others(trial: nn.Module, names: Sequence[str], calls: Sequence[Example]) -> bool:
    """NaN gets through a weight of any size, so this also holds once a zero or a tiny scale has been trained."""

    def spoil(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (args[0].index_fill(1, torch.arange(1, args[0].shape[1], device=args[0].device), torch.nan), *args[1:])

    for name in names:
        named_modules(trial)[name].register_forward_pre_hook(spoil)
    try:
        outputs = [call.run(trial) for call in calls]
    except Exception:  # the user's forward can raise anything
        return True
    return any(output.isnan().any() for output in tensors_in(outputs))
