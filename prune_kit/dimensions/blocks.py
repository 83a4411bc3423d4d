"""The dimension "blocks": residual branches that can go, and the modules whose removal takes their time away."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.calibration.batches import Batches
from prune_kit.dimensions.caches import continuation
from prune_kit.dimensions.dimension import Dimension, Ladder, Level, Specimen, Summary, Table
from prune_kit.graph.groups import Protected
from prune_kit.graph.tape import SUMS, ModuleCall, Tape, Value
from prune_kit.importance.branches import Switch, rank_branches
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example, training_calls
from prune_kit.model.naming import is_within, layer_name, named_modules, named_tensors, plain_name
from prune_kit.surgery.edits import Replace
from prune_kit.surgery.equivalence import TOLERANCE, plan_fault, relative_error
from prune_kit.surgery.modules import dense_keys
from prune_kit.surgery.plan import Plan

UNCHANGING = {"dropout", "dropout1d", "dropout2d", "dropout3d", "clone", "contiguous"}  # in eval mode
KEEPS_SIGN = ("max_pool", "avg_pool", "adaptive_")


@dataclass(frozen=True)
class Branch:
    """Zeroing `tensors` masks it, and `edits` remove it. Branches of one `kind` run the same ops on the same shapes."""

    name: str
    tensors: tuple[str, ...]
    edits: tuple[Replace, ...]
    kind: int


class Blocks(Dimension):
    """A level is the indices of the branches that go."""

    option = key = state_key = "blocks"
    removes_weights = True
    unasked = ()
    _unproven: Collection[Branch] = ()  # those that stay only because they failed a trial

    def __init__(self, specimen: Specimen) -> None:
        found, proven, self.protected = find_branches(specimen.model, specimen.example, specimen.tape, specimen.ignored)
        # A layer that may lose only part of itself must stay.
        self._allowed = [one for one in found if all(specimen.limits.get(name, 1) == 1 for name in one.tensors)]
        self.branches = [one for one in self._allowed if one in proven]
        self._unproven = [one for one in self._allowed if one not in proven]
        if not found and not self.protected:
            self.refuse("the model adds no branch to that branch's own input")

    @property
    def deepest(self) -> Level:
        return tuple(range(len(self.branches))) or None

    def ladder(self, batches: Batches, cost: Callable[[Level], float], idle: Collection[str]) -> Ladder:
        return RankedBranches(self.branches, batches, cost, idle)

    def plan(self, level: Level) -> Plan:
        return removal(self.branches[index] for index in level)

    def zeroed(self, level: Level) -> list[str]:
        return [name for index in level for name in self.branches[index].tensors]

    def to_state(self, level: Level) -> Any:
        return [self.branches[index].name for index in level]

    @property
    def admissible(self) -> Any:
        return [one.name for one in self._unproven]

    def admit(self, saved: Any) -> bool:
        """An earlier release ran fewer trials. The blocks that it removed have no weights left to restore."""
        names = {one.name for one in self._unproven if one.name in saved}
        if not names:
            return False
        for entry in (entry for entry in self.protected if names.intersection(entry.layers)):
            warnings.warn(
                f"The saved run has removed {entry.name}, and goes on so. A new run would keep it: {entry.reason}.",
                stacklevel=1,
            )
        self.protected = [entry for entry in self.protected if not names.intersection(entry.layers)]
        self._unproven = [one for one in self._unproven if one.name not in names]
        self.branches = [one for one in self._allowed if one not in self._unproven]
        return True

    def from_state(self, saved: Any, applied: Plan) -> Level:
        known = {branch.name: index for index, branch in enumerate(self.branches)}
        if lost := [name for name in saved if name not in known]:
            raise LookupError(", ".join(lost[:5]))
        return tuple(known[name] for name in saved)

    def summary(self, level: Level, removed: Collection[str]) -> Any:
        return [
            {"name": branch.name, "modules": [edit.name for edit in branch.edits], "removed": index in (level or ())}
            for index, branch in enumerate(self.branches)
        ]

    def phrase(self, level: Level) -> str:
        return f"{len(level)} of {len(self.branches)} blocks removed"

    @staticmethod
    def describe(summary: Summary) -> str | None:
        gone = [block["name"] for block in summary if block["removed"]]
        return f"Removed {len(gone)} of {len(summary)} blocks: {', '.join(gone)}." if gone else None

    @staticmethod
    def describe_reach(summary: Summary) -> str | Table:
        return [("Block", "Modules that go with it"), *((one["name"], ", ".join(one["modules"])) for one in summary)]


class RankedBranches(Ladder):
    """Each rung removes one more branch. They are ranked only as far as the planner asks."""

    def __init__(
        self,
        branches: list[Branch],
        batches: Batches,
        cost: Callable[[Level], float],
        idle: Collection[str],
        switch: Switch | None = None,
    ) -> None:
        self._switch = switch or (lambda model, index: _zeroed(model, branches[index]))
        self._branches, self._batches, self._cost, self._idle = branches, batches, cost, idle
        self.rungs, self._order, self._ranking = len(branches), list[int](), self._rank()

    def level(self, rung: int) -> Level:
        try:
            self._order += islice(self._ranking, max(0, rung - len(self._order)))
        except BaseException:  # that ends the generator, and a search goes on to other budgets
            self._order, self._ranking = [], self._rank()
            raise
        return tuple(sorted(self._order[:rung])) or None

    def estimate(self, rung: int) -> float:
        return max(1 - sum(self._savings[index] for index in self.level(rung) or ()), 1e-4)

    @property
    def floor(self) -> float:
        return 1 - 1.2 * sum(self._savings)

    def stops(self, enough: int) -> list[int]:
        return [enough - 1, enough // 2]

    @cached_property
    def _savings(self) -> list[float]:
        """Each branch's fraction of the dense cost. Branches of one kind are measured together, to reduce noise."""
        kinds = defaultdict(list)
        for index, branch in enumerate(self._branches):
            kinds[branch.kind].append(index)
        each = {kind: (1 - self._cost(tuple(own))) / len(own) for kind, own in kinds.items()}
        return [max(0 if is_within(one.name, self._idle) else each[one.kind], 1e-4) for one in self._branches]

    def _rank(self) -> Iterator[int]:
        yield from rank_branches(self._batches, self._switch, self._savings)


@contextmanager
def _zeroed(model: nn.Module, branch: Branch) -> Iterator[None]:
    """Swap in zeros for the branch's tensors. Their memory is shared with the dense model, so it is not written."""
    tensors = named_tensors(model)
    before = [(tensors[name], tensors[name].data) for name in branch.tensors]
    for tensor, values in before:
        tensor.data = torch.zeros_like(values)
    yield
    for tensor, values in before:
        tensor.data = values


def removal(branches: Iterable[Branch]) -> Plan:
    edits = [edit for branch in branches for edit in branch.edits]
    names = [edit.name for edit in edits]
    return Plan(tuple(edit for edit in edits if not is_within(edit.name.rpartition(".")[0], names)))


def zero_branches(tensors: Mapping[str, Tensor], branches: Iterable[Branch]) -> None:
    for branch in branches:
        for name in branch.tensors:
            tensors[name].detach().zero_()


def find_branches(
    model: nn.Module, example: Example, tape: Tape, ignored: Collection[str]
) -> tuple[list[Branch], list[Branch], list[Protected]]:
    """The branches that were tried, those of them that a trial proves can go, and why each of the others stays."""
    finder, branches, protected = _Finder(model, tape), [], []
    for index in sorted(tape.useful - {len(tape.steps)}):
        for found in finder.at(index):
            if any(is_within(name, example.outside) for name in found.tensors):
                continue
            if not found.edits or any(name in ignored for name in found.tensors):
                why = "it matches `ignore`" if found.edits else "its layers also run elsewhere, or are no submodules"
                protected.append(Protected(f"{found.name} (block)", (found.name,), 0, why))
            else:
                branches.append(found)
    tried = list(branches)
    training, _ = training_calls(example, scratch_copy(model))
    if branches and (cached := continuation(model, example)):
        needed = _needed_by_a_cache(model, branches, cached)
        why = "without it, a sequence goes on differently from its key-value cache"
        protected += [Protected(f"{one.name} (block)", (one.name,), 0, why) for one in needed]
        branches = [one for one in branches if one not in needed]
    # The removal of a branch would hide a fault of those inside it, so each depth of nesting has its own trial.
    depths = defaultdict(list)
    for branch in branches:
        depths[sum(set(branch.tensors) < set(other.tensors) for other in branches)].append(branch)
    pending, sound = list(depths.values()), []
    while pending:
        trial = pending.pop()
        mask = partial(zero_branches, branches=trial)
        fault = plan_fault(model, removal(trial), mask, example, training)
        if fault is None:
            sound += trial
        elif len(trial) == 1:
            protected.append(Protected(f"{trial[0].name} (block)", (trial[0].name,), 0, f"without it, {fault}"))
        else:
            pending += [trial[len(trial) // 2 :], trial[: len(trial) // 2]]
    return tried, sound, protected


def _needed_by_a_cache(model: nn.Module, branches: list[Branch], cached: Example) -> list[Branch]:
    """The branches that a key-value cache needs. Each is tried alone: with no attention left, no cache is read."""
    modules, needed = named_modules(trial := scratch_copy(model).float()), []
    for branch in branches:
        with _zeroed(trial, branch):
            expected = cached.run(trial)
        (plan := removal([branch])).apply(trial)
        try:
            agrees = relative_error(cached.run(trial), expected) <= TOLERANCE
        except Exception:  # the user's forward can raise anything
            agrees = False
        plan.undo(trial, lambda _, tensor: tensor, modules.__getitem__)
        needed += [] if agrees else [branch]
    return needed


class _Finder:
    def __init__(self, model: nn.Module, tape: Tape) -> None:
        self._tape, self._modules, self._tensors = tape, named_modules(model), named_tensors(model)
        runs = Counter(call.name for call in tape.calls)
        self._calls = [call for call in tape.calls if call.name and runs[call.name] == 1 and call.start < call.stop]
        self._uses = Counter(name for step in tape.steps for name in step.stored)

    def at(self, index: int) -> Iterator[Branch]:
        """The branch that ends in this step, if that is a sum of some value and a function of that value."""
        step = self._tape.steps[index]
        if step.name not in SUMS or len(step.reads) != 2:
            return
        for skip, end in (step.reads, step.reads[::-1]):
            # An earlier cut may have left the branch with the first token alone.
            if end.shape != skip.shape and not (
                len(skip.shape) == 3 and end.shape == (skip.shape[0], 1, skip.shape[2])
            ):
                continue
            source, members = self._origin(skip), self._only_for(end, index, self._origin(skip).step)
            steps = [self._tape.steps[member] for member in sorted(members)]
            stored = Counter(name for member in steps for name in member.stored)
            weights = [name for name in stored if sum(size > 1 for size in self._tensors[name].shape) > 1]
            if not weights or not any(self._origin(value) is source for member in steps for value in member.reads):
                continue
            edits = self._whole_module(index, members, source) or self._parts(members)
            gone = [plain_name(edit.name) for edit in edits]
            if any(self._uses[name] > stored[name] or not is_within(name, gone) for name in weights):
                edits = []
            # These are divided by, so zeros would be harmful.
            divisors = {name for member in steps if member.name == "weight_norm" for name in member.stored[:1]}
            divisors |= {name for name in stored if name.endswith("running_var")}
            zeroed = [name for name in stored if self._uses[name] == stored[name] and name not in divisors]
            zeroed = [name for name in zeroed if self._tensors[name].is_floating_point() and self._tensors[name].ndim]
            name = max(edits, key=lambda edit: len(edit.keys)).name if edits else layer_name(weights[0])
            kind = hash(tuple((member.name, member.outputs[0].shape) for member in steps))
            yield Branch(name, tuple(zeroed), tuple(edits), kind)
            return

    def _origin(self, value: Value) -> Value:
        while value.step >= 0 and (step := self._tape.steps[value.step]).name in UNCHANGING and step.reads:
            value = step.reads[0]
        return value

    def _only_for(self, end: Value, total: int, first: int) -> set[int]:
        """The steps after `first` that serve nothing but the term `end` of the sum in step `total`."""
        tape, members = self._tape, set[int]()
        for index in range(end.step, first, -1):
            readers = {reader for value in tape.steps[index].outputs for reader in tape.readers.get(value, ())}
            readers &= tape.useful
            if readers and readers <= ({total} if index == end.step else members):
                members.add(index)
        return members

    def _steps_of(self, call: ModuleCall) -> set[int]:
        return self._tape.useful.intersection(range(call.start, call.stop))

    def _replacement(self, call: ModuleCall, result: str) -> Replace:
        name = plain_name(call.name)
        return Replace(name, result, call.outputs, dense_keys(self._modules[name]))

    def _whole_module(self, total: int, members: set[int], source: Value) -> list[Replace]:
        """The innermost module that is just this sum, and perhaps a ReLU after it."""
        for call in reversed(self._calls):
            if not (call.start <= min(members) and total < call.stop and call.inputs[:1] and call.result):
                continue
            others = [(index, self._tape.steps[index].name) for index in self._steps_of(call) - members - {total}]
            rest = [(index, name) for index, name in others if name not in UNCHANGING]
            enters = call.inputs[0] is not None and self._origin(call.inputs[0]) is source
            if enters and call.result.step >= total and all(name == "relu" and index > total for index, name in rest):
                same = "copy" if self._is_overwritten(call.result) else "input"
                return [self._replacement(call, "relu" if rest and not self._is_rectified(source) else same)]
        return []

    def _is_overwritten(self, value: Value) -> bool:
        """Whether a later op writes to it. That must not reach the block's input, which a backward pass may need."""
        steps = self._tape.steps
        readers = [steps[index] for index in self._tape.readers.get(value, ()) if index < len(steps)]
        sharing = [step for step in readers if step.aliases and step.reads[0] is value]
        return any(step.writes or any(map(self._is_overwritten, step.outputs)) for step in sharing)

    def _is_rectified(self, value: Value) -> bool:
        while (value := self._origin(value)).step >= 0:
            step = self._tape.steps[value.step]
            if not step.name.startswith(KEEPS_SIGN):
                return step.name == "relu"
            value = step.reads[0]
        return False

    def _parts(self, members: set[int]) -> list[Replace]:
        """The outermost modules inside the branch. They hand the sum's shape on, and the last gives zeros of it."""
        calls, left = [], set(members)
        for call in self._calls:
            own = self._steps_of(call)
            # A dropout is left to its training, and has nothing to remove.
            if own and own <= left and any(self._tape.steps[index].name not in UNCHANGING for index in own):
                calls.append(call)
                left -= own
        # An op in place that stays behind must not be handed the sum's other term.
        between = "zeros" if any(self._tape.steps[index].writes for index in left) else "input"
        return [self._replacement(call, "zeros" if call is calls[-1] else between) for call in calls]
