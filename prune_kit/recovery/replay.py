"""Runs a recorded forward on the dense and the pruned weights side by side, and can pause at any op."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from prune_kit.graph.tape import OpCall, Stored, Tape, Value, results_of, substituted
from prune_kit.model.copying import device_of
from prune_kit.model.example import Example
from prune_kit.model.modes import sandbox
from prune_kit.model.nested import tensors_in

RANDOM = {"rand", "randn", "rand_like", "randn_like", "normal", "uniform", "bernoulli", "dropout"}
DENSE, PRUNED = 0, 1


def _may_write_to_inputs(tape: Tape) -> bool:
    inputs = set(tape.inputs)
    return any(step.aliases and not inputs.isdisjoint(step.reads) for step in tape.steps)


class Replay:
    """The pruned side follows the dense one's branches and indices, so that their rows always pair up.

    On that side, the `bypassed` modules return their input.
    """

    def __init__(
        self,
        tape: Tape,
        call: Example,
        dense: nn.Module,
        tensors: Sequence[Mapping[str, Tensor]],
        bypassed: Collection[str] = (),
    ) -> None:
        self._bypasses = {one.start: (one.inputs[0], one.result) for one in tape.calls if one.name in bypassed}
        self.tape, self.position, self._tensors, self._device = tape, 0, tensors, device_of(dense)
        # The two sides share the inputs, which are often the largest values, unless an op may write to one.
        inputs = [call.inputs_for(dense)]
        inputs += [call.inputs_for(dense)] if _may_write_to_inputs(tape) else inputs
        self.values = [dict(zip(tape.inputs, tensors_in(own))) for own in inputs]

    def arguments(self, side: int, step: OpCall, given: Mapping[Value, Tensor] | None = None) -> Any:
        """The step's (args, kwargs), with `given` in the place of some values."""
        values, tensors = self.values[side] | dict(given or {}), self._tensors[side]

        def actual(item: Any) -> Any:
            if isinstance(item, Value):
                return values[item]
            if isinstance(item, Stored):
                return tensors[item.name]
            return item.clone() if isinstance(item, Tensor) else item  # the op may write to a constant

        return substituted((step.args, step.kwargs), actual)

    def results(self, side: int, step: OpCall, given: Mapping[Value, Tensor] | None = None) -> list[Tensor]:
        args, kwargs = self.arguments(side, step, given)
        # Both sides draw the same numbers.
        draws = step.name in RANDOM and kwargs.get("training", True)
        with sandbox(self._device) if draws else ExitStack():
            return results_of(step.name, args, step.op(*args, **kwargs))

    def run_to(self, position: int) -> None:
        """Run the steps before `position`, and drop each value after its last use."""
        readers = self.tape.readers
        for index in range(self.position, position):
            step, (given, result) = self.tape.steps[index], self._bypasses.get(index, (None, None))
            if given and result:
                self.values[PRUNED][result] = self.values[PRUNED][given].clone()
            for value, dense, pruned in zip(step.outputs, self.results(DENSE, step), self.results(PRUNED, step)):
                follows = not (dense.is_floating_point() or dense.is_complex() or step.aliases)
                if readers.get(value):
                    self.values[DENSE][value] = dense
                    self.values[PRUNED].setdefault(value, dense.clone() if follows else pruned)
            for value in step.reads:
                if readers[value][-1] == index:
                    for side in self.values:
                        side.pop(value, None)
        self.position = max(position, self.position)

    def fork(self) -> Replay:
        """A copy that can run ahead."""
        twin = copy.copy(self)
        twin.values = [dict(zip(side, copy.deepcopy(list(side.values())))) for side in self.values]
        return twin
