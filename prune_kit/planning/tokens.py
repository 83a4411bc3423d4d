"""Finds the last layers of a transformer whose output reads only its class token, and so needs no other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from prune_kit.graph.tape import Tape
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example, training_calls
from prune_kit.model.naming import is_within, named_modules, named_tensors, plain_name
from prune_kit.model.nested import tensors_in
from prune_kit.surgery.edits import FirstToken
from prune_kit.surgery.equivalence import plan_fault
from prune_kit.surgery.plan import Plan


def find_first_token_modules(model: nn.Module, example: Example, tape: Tape, ignored: Collection[str]) -> list[str]:
    """The outermost modules that give the same result on the first token of their [N, tokens, width] input alone."""
    modules, runs, found = named_modules(model), Counter(call.name for call in tape.calls), list[str]()
    for call in reversed(tape.calls):
        name, tokens = plain_name(call.name), next(iter(call.inputs), None)
        own = [f"{name}.{key}" for key in named_tensors(modules[name])]
        if not (own and tokens) or is_within(name, example.outside) or tokens.shape[1:-1].numel() == 1:
            continue
        # An index or a mask may pick the first token for this example and another for the next.
        picks = any(not value.is_float for step in tape.steps[call.start :] for value in step.reads)
        if len(tokens.shape) != 3 or runs[call.name] > 1 or picks:
            break
        if _reads_others(scratch_copy(model), [name], [example]):
            break
        if not any(tensor in ignored for tensor in own):
            found = [name, *(inner for inner in found if not is_within(inner, [name]))]
    if not found:
        return []
    training, _ = training_calls(example, in_training := scratch_copy(model))
    if _reads_others(in_training, found, training):
        return []
    return [] if plan_fault(model, first_token(found), lambda _: None, example, training) else found


def first_token(modules: Sequence[str]) -> Plan:
    return Plan(tuple(map(FirstToken, modules)))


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
