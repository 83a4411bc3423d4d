"""The fields of a config that count layers, and which of those layers can go."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from prune_kit.graph.tape import Tape
from prune_kit.model.naming import is_within, named_modules, plain_name
from prune_kit.portable.trials import Trials
from prune_kit.storage.pretrained.rebuilding import field_at
from prune_kit.surgery.edits import Replace
from prune_kit.surgery.modules import Removed, dense_keys
from prune_kit.surgery.plan import Plan


@dataclass(frozen=True)
class Stack:
    """A list of `layers`, whose length is the config field `path`. Each of the fields `lists` has an entry per layer.

    The fields `derived` are unset, so that the config computes them again. `removals` has the edit for each layer that
    can be removed, and `faults` the reason for each that can't.
    """

    path: str
    layers: tuple[str, ...]
    lists: dict[str, list[Any]]
    derived: tuple[str, ...]
    removals: dict[str, Replace]
    faults: dict[str, str]

    def without(self, removed: Collection[str]) -> dict[str, Any]:
        kept = [index for index, name in enumerate(self.layers) if name not in removed]
        lists = {path: [each[index] for index in kept] for path, each in self.lists.items()}
        return {self.path: len(kept)} | lists | dict.fromkeys(self.derived)


def find_stacks(trials: Trials, tape: Tape) -> list[Stack]:
    lists = {
        name: tuple(f"{name}.{key}" for key, child in module.named_children() if not isinstance(child, Removed))
        for name, module in named_modules(trials.root).items()
        if is_within(name, [trials.name]) and next(module.named_children(), ("",))[0] == "0"
    }
    stacks: dict[str, Stack] = {}
    for path, count in trials.numbers().items():
        if (alike := [name for name, layers in lists.items() if len(layers) == count and name not in stacks]) and (
            found := _counted_by(trials, path, {name: lists[name] for name in alike})
        ):
            stacks[found.layers[0].rpartition(".")[0]] = _with_removals(trials, tape, found)
    return list(stacks.values())


def _counted_by(trials: Trials, path: str, lists: dict[str, tuple[str, ...]]) -> Stack | None:
    """The stack that the field `path` counts: lowering the field by one must remove only that stack's last layer."""
    count, parent = field_at(trials.fields, path), path.rpartition(".")[0]
    siblings = field_at(trials.fields, parent) if parent else trials.fields
    items = siblings.items() if isinstance(siblings, dict) else ()
    beside = {f"{parent}.{key}".lstrip("."): value for key, value in items if isinstance(value, list)}
    each = {key: value for key, value in beside.items() if len(value) == count}
    # A list may have that length by chance. A list that the config computes is unset, to be computed again.
    derived = tuple(key for key in beside if key not in each and trials.is_derived(key))
    for own, unset in [(each, ()), *[({}, ())] * bool(each), *[(each, derived)] * bool(derived)]:
        for layers in lists.values():
            stack = Stack(path, layers, own, unset, {}, {})
            left = {name: shape for name, shape in trials.dense.items() if not is_within(name, layers[-1:])}
            if trials.shapes(stack.without(layers[-1:])) == left:
                return stack
    return None


def _with_removals(trials: Trials, tape: Tape, stack: Stack) -> Stack:
    """Find by trials which layers can be removed.

    Removing a layer renumbers all later ones. So once one layer passes, all later ones are tried together.
    """
    removals, faults = {}, {}
    kinds = [
        [each[place] for each in stack.lists.values() if isinstance(each[place], str)]
        for place in range(len(stack.layers))
    ]
    for place, name in enumerate(stack.layers):
        calls = [call for call in tape.calls if plain_name(call.name) == name]
        if kinds.index(kinds[place]) == place:  # a key-value cache takes its length from such a layer
            faults[name] = "the first layer of each kind stays"
        elif not calls or not all(call.result and call.inputs[:1] and call.inputs[0] for call in calls):
            faults[name] = "the example does not call it with a tensor"
        elif any(call.inputs[0].shape != call.result.shape for call in calls):  # type: ignore[union-attr]
            faults[name] = "its result has another shape than its input"
        else:
            removals[name] = Replace(name, "input", calls[0].outputs, dense_keys(named_modules(trials.root)[name]))

    def fault(names: list[str]) -> str | None:
        return trials.fault(Plan(tuple(removals[name] for name in names)), stack.without(names))

    for first in list(removals):
        if not (found := fault([first]) or (len(removals) > 1 and fault(list(removals)))):
            break
        faults[first] = f"without it, {found}"
        del removals[first]
    return replace(stack, removals=removals, faults=faults)
