"""Finds the cuts that a model's Hugging Face configs can describe, and the config changes for a given cut."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn

from prune_kit.compat.huggingface import pretrained_models
from prune_kit.graph.groups import Graph, restricted
from prune_kit.graph.reasons import NO_FIELD
from prune_kit.graph.tape import Tape
from prune_kit.model.example import Example
from prune_kit.model.naming import is_within, named_modules, plain_name
from prune_kit.portable.proof import rebuilding_fault
from prune_kit.portable.stacks import Stack, find_stacks
from prune_kit.portable.trials import Trials
from prune_kit.portable.widths import WidthField, find_width_fields
from prune_kit.surgery.edits import Describe
from prune_kit.surgery.equivalence import ShrinkError
from prune_kit.surgery.plan import Plan


class Configs:
    """The configs of the outermost Hugging Face models in `model`.

    Call `restricted` and `stacks` first: they find the fields with which `described` describes a cut.
    """

    def __init__(self, model: nn.Module, example: Example) -> None:
        names = [name for name in map(plain_name, pretrained_models(model)) if not is_within(name, example.outside)]
        self._names = [name for place, name in enumerate(names) if not is_within(name, names[:place])]
        if not names:
            raise ValueError(
                f"portable=True needs a Hugging Face model, and this {type(model).__name__} neither is nor holds one."
            )
        self._example = example
        self._earlier = {name: Trials(model, name, example).earlier for name in self._names}
        self._config_paths = {name: _config_paths(named_modules(model)[name]) for name in self._names}
        self._widths: dict[str, tuple[Graph, list[WidthField]]] = {}
        self._stacks: dict[str, list[Stack]] = {}

    def restricted(self, model: nn.Module, graph: Graph) -> Graph:
        """The graph in which only groups with a config field can be cut, and those of one field are cut equally."""
        reasons = dict.fromkeys(range(len(graph.groups)), NO_FIELD)
        for name in self._names:
            fields, faults = find_width_fields(Trials(model, name, self._example), graph)
            self._widths[name], reasons = (graph, fields), reasons | faults
        ties = [field.tie for _, fields in self._widths.values() for field in fields]
        free = {index for tie in ties for index in tie.groups}
        return restricted(graph, ties, {i: f"portable=True, and {why}" for i, why in reasons.items() if i not in free})

    def stacks(self, model: nn.Module, tape: Tape) -> list[Stack]:
        self._stacks = {name: find_stacks(Trials(model, name, self._example), tape) for name in self._names}
        return [stack for own in self._stacks.values() for stack in own]

    def described(self, plan: Plan) -> Plan:
        """The plan, with a `Describe` edit that holds the new config values for each model that it cuts."""
        edits = [
            Describe(f"{name}.{inner}".strip("."), own)
            for name in self._names
            if (changes := self._changes(name, plan))
            for inner, path in self._config_paths[name].items()
            if (own := _under(path, self._earlier[name] | changes))
        ]
        return replace(plan, edits=(*plan.edits, *edits))

    def _changes(self, name: str, plan: Plan) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if name in self._widths:
            graph, fields = self._widths[name]
            for field in fields:
                changes |= field.at(level) if (level := field.level_in(plan, graph)) < field.tie.whole else {}
        for stack in self._stacks.get(name, ()):
            changes |= stack.without(plan.removed) if set(stack.layers) & set(plan.removed) else {}
        return changes

    def check(self, model: nn.Module, plan: Plan) -> None:
        """Raise unless each model that is built from its new config computes what `model` does under `plan`."""
        for name in self._names:
            changes = self._changes(name, plan)
            if changes and (fault := rebuilding_fault(model, name, self._example, plan, self._earlier[name] | changes)):
                raise ShrinkError(f"with {changes} in the config, {fault}", "Leave out portable=True.")


def _config_paths(model: Any) -> dict[str, str]:
    """For each inner model, which can be saved alone, the path to its config within the outer config."""
    paths = {id(model.config): ""} | {id(value): f"{key}." for key, value in vars(model.config).items()}
    inner = pretrained_models(model).items()
    return {plain_name(name): paths[id(one.config)] for name, one in inner if id(one.config) in paths}


def _under(path: str, changes: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(path): value for key, value in changes.items() if key.startswith(path)}
