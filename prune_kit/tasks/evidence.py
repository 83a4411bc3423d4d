"""What can be seen of one output: its name, its values on some real batches, and the ops that make it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from prune_kit.graph.layer_rules import WEIGHTED_OPS
from prune_kit.graph.picks import picks_rows
from prune_kit.graph.tape import SUMS, OpCall, Tape, Value
from prune_kit.tasks.answer import Answer

_LAYERS = {*WEIGHTED_OPS, "matmul", "mm", "addmm", "einsum"}
POOLINGS = ("mean", "amax", "adaptive_avg_pool", "adaptive_max_pool", "avg_pool")
# These move or average values, and leave their meaning as it is.
_CARRIERS = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "getitem"),
    *("contiguous", "clone", "detach", "to", "float", "type", "dropout", "interpolate", "upsample", "masked_fill"),
    *POOLINGS,
)
_SCALINGS = {"add", "iadd", "sub", "isub", "mul", "imul", "div", "truediv"}
_MOST_VALUES = 2**22


def is_layer(step: OpCall) -> bool:
    return step.name in _LAYERS and bool(step.stored)


@dataclass(frozen=True)
class Evidence:
    """`values` has the tape's value for each output, and `shapes` the shape of each stored tensor, by name."""

    name: str
    answers: Sequence[Answer]
    tape: Tape
    values: Mapping[str, Value | None]
    shapes: Mapping[str, torch.Size]

    @property
    def key(self) -> str:
        """The last part of the name."""
        return self.name.rpartition(".")[2]

    @property
    def first(self) -> Tensor:
        return self.answers[0].tensors[self.name]

    def rows(self, axis: int) -> Tensor:
        """An even sample of the vectors along `axis`, as [rows, width], without the padding."""
        parts, is_bare = list[Tensor](), self.is_bare_map
        for answer in self.answers:
            if (values := answer.tensors.get(self.name)) is not None and values.ndim == self.first.ndim:
                rows = answer.padding.without(values[..., None] if is_bare else vectors(values, axis))
                if not parts or rows.shape[1] == parts[0].shape[1]:
                    parts.append(_thinned(rows, _MOST_VALUES // len(self.answers)).float())
        return torch.cat(parts)

    @cached_property
    def chain(self) -> list[OpCall]:
        """The ops back from the output, up to and with the first that does more than carry values on."""
        return self._chain_from(self.values.get(self.name))

    def _chain_from(self, value: Value | None) -> list[OpCall]:
        steps = []
        while value and value.step >= 0:
            steps.append(step := self.tape.steps[value.step])
            if not (step.name.startswith(_CARRIERS) or (step.name in _SCALINGS and len(step.reads) == 1)):
                break
            value = next(iter(step.reads), None)
        return steps

    @property
    def maker(self) -> str:
        """The name of the op that gives the values their meaning, such as "linear", "softmax" or "layer_norm"."""
        name = self.chain[-1].name if self.chain else ""
        # Scaled or shifted chances are no chances any more. That is how depths and pixels get their range.
        scalings = [step.name for step in self.chain if step.name in _SCALINGS]
        return scalings[0] if scalings and name in ("sigmoid", "softmax") else name

    @property
    def is_from_layer(self) -> bool:
        """Whether it is a layer's result, or the sum of several layers' results."""
        is_sum = self.maker in SUMS and len(self.chain[-1].reads) == 2
        chains = [self._chain_from(value) for value in self.chain[-1].reads] if is_sum else [self.chain]
        return all(chain and is_layer(chain[-1]) for chain in chains)

    @property
    def is_from_rectified_layer(self) -> bool:
        before = self._chain_from(next(iter(self.chain[-1].reads), None)) if self.maker == "relu" else []
        return bool(before) and is_layer(before[-1])

    @property
    def channel_axis(self) -> int:
        """Maps and the results of convs have their channels second. All else has them last."""
        from_conv = self.maker.startswith("conv") and self.chain[-1].outputs[0].shape[:2] == self.first.shape[:2]
        return 1 if self.first.ndim > 3 or from_conv else -1

    @property
    def is_bare_map(self) -> bool:
        """Whether it has one value for each pixel, and no axis for channels."""
        if self.first.ndim != 3:
            return False
        images = self.answers[0].images
        has_one_channel = any(
            step.name == "conv2d" and step.outputs[0].shape[1] == 1 for step in self.since_last_layers()
        )
        return images is not None and (has_one_channel or self.first.shape[1:] == images.shape[2:])

    @property
    def is_bare_sequence(self) -> bool:
        """Whether it has one value for each position of a padded sequence, as the start of an answer has."""
        shape, layers = self.first.shape, filter(is_layer, self.since_last_layers())
        return self.answers[0].padding.mask(shape) is not None and any(
            one.outputs[0].shape[:-1] == shape for one in layers
        )

    @property
    def spans_vocabulary(self) -> bool:
        """Whether each position has a value for each row of the first table in which the model looks up its input."""
        tables = (step.stored[0] for step in self.tape.steps if step.name == "embedding" and step.stored)
        return self.first.shape[2:] == next((self.shapes[name][:1] for name in tables), None)

    def since_last_layers(self) -> list[OpCall]:
        return since_last_layers(self.tape, [self.values.get(self.name)])

    @property
    def is_picked(self) -> bool:
        """Whether its rows were picked by their values, as by top-k or NMS."""
        return any(picks_rows(self.tape, step) for step in self.since_last_layers())

    def sources_of(self, names: Iterable[str]) -> set[str]:
        """The outputs from which any of these outputs is made."""
        ancestors = _ancestors(self.tape, [self.values.get(name) for name in names], through_layers=True)
        return {name for name, value in self.values.items() if value in ancestors}


def since_last_layers(tape: Tape, values: Sequence[Value | None]) -> list[OpCall]:
    """The steps that lead to `values` with no layer in between, and the layers that they start from."""
    steps = {value.step for value in _ancestors(tape, values, through_layers=False)}
    return [tape.steps[index] for index in sorted(steps - {-1})]


def _ancestors(tape: Tape, values: Sequence[Value | None], *, through_layers: bool) -> set[Value]:
    found, waiting = set[Value](), [value for value in values if value]
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            if value.step >= 0 and (through_layers or not is_layer(tape.steps[value.step])):
                waiting += tape.steps[value.step].reads
    return found


def vectors(values: Tensor, axis: int) -> Tensor:
    """With `axis` last. An output with one number for each sample, or in all, gets such an axis."""
    return values.movedim(axis, -1) if values.ndim > 1 else values.reshape(-1, 1)


def _thinned(rows: Tensor, most_values: int) -> Tensor:
    """A seeded sample of the rows, with about `most_values` values."""
    count = max(most_values // max(rows.shape[1:].numel(), 1), 2)
    if len(rows) <= count:
        return rows
    return rows[torch.randint(len(rows), (count,), generator=torch.Generator().manual_seed(0)).to(rows.device)]
