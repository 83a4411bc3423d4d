"""How much work and memory a cut may take.

Work is counted in the seconds that a reference machine would need, and never read from a clock. So a seed gives the
same model on a busy machine.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from prune_kit.graph.tape import Tape
from prune_kit.graph.tracer import count_macs
from prune_kit.model.example import Example
from prune_kit.model.samples import samples_in

EFFORTS = {"quick": 0.15, "normal": 1.0, "thorough": 4.0}


class Machine(NamedTuple):
    macs_per_second: float
    bytes_per_second: float
    seconds_per_op: float
    seconds: float
    """What recovery may take at normal effort. The other steps get fractions of it."""
    batch_seconds: float
    """A larger batch is no faster for each sample."""
    training_batch: int
    rows_per_input: int
    """Positions that a Gram matrix takes, for each input of its layer."""
    widest: int
    """Inputs of the widest layer whose Gram matrix is cheap to factor."""
    reuse: int
    """Training steps for each batch that is read, since a loader can't keep up with a GPU."""


CPU = Machine(4e10, 4e9, 2e-5, 110, 0.8, 16, 32, 5000, 1)  # two cores
GPU = Machine(3e14, 2e12, 1e-5, 36, 0.012, 128, 256, 10_000, 4)  # an H100, in bfloat16
CPU_MEMORY = 2 * 2**30  # a GPU's limit is half of its memory


class Allowance(NamedTuple):
    """A step takes as many samples as one forward of each has room for in this `fraction` of the work."""

    fraction: float
    fewest: int
    most: int


READ = Allowance(0, 4096, 4096)
GRAMS = Allowance(0.15, 128, 4096)
REFIT = Allowance(0.03, 48, 512)
NORMS = Allowance(0.02, 32, 4096)
GRADIENTS = Allowance(0.01, 16, 128)
JUDGING = Allowance(0.015, 16, 256)
REPORT = Allowance(0.1, 256, 256)
BRANCHES = Allowance(0.3, 128, 16384)  # for all trials of all branches together
MOST_STEPS, MOST_PASSES, LARGEST_BATCH = 2000, 100, 128


class Schedule(NamedTuple):
    steps: int
    uses_muon: bool
    seeks_rate: bool
    """Whether other learning rates are tried, after the first."""


@dataclass(frozen=True)
class Cost:
    """`macs` and `bytes` are those of one sample's forward. `ops` and `weight_bytes` don't grow with the batch."""

    macs: float
    bytes: float
    ops: int
    weight_bytes: int

    @classmethod
    def of(cls, model: nn.Module, call: Example, tape: Tape) -> Cost:
        # A loss makes several tensors of the outputs' size, which for a language model outweigh all the rest.
        written = tape.written_bytes + 6 * sum(value.bytes for value in tape.outputs if value)
        weights = sum(weight.nbytes for weight in model.parameters())
        return cls(
            count_macs(model, call) / samples_in(call), max(written, 1) / samples_in(call), len(tape.steps), weights
        )


def memory_limit(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory // 2 if device.type == "cuda" else CPU_MEMORY


@dataclass(frozen=True)
class Budget:
    """A smaller one runs the same algorithm on less. `cost` is the dense model's, once a batch has shown it."""

    effort: float
    machine: Machine
    memory: int
    cost: Cost = Cost(0, 1, 0, 0)
    largest_batch: int = LARGEST_BATCH

    @classmethod
    def of(cls, effort: str, device: torch.device) -> Budget:
        return cls(EFFORTS[effort], GPU if device.type == "cuda" else CPU, memory_limit(device))

    def halved(self) -> Budget:
        return replace(self, memory=self.memory // 2, largest_batch=max(self.batch_size // 2, 1))

    @property
    def data_bytes(self) -> int:
        return self.memory // 4

    @property
    def activation_bytes(self) -> int:
        return self.memory // 4

    @property
    def gram_bytes(self) -> int:
        return self.memory * 2 // 5

    @property
    def output_bytes(self) -> int:
        """For the dense model's outputs, of which judging and recovery each cache a half."""
        return self.memory // 10

    def _seconds(self, cost: Cost) -> float:
        return cost.macs / self.machine.macs_per_second + cost.bytes / self.machine.bytes_per_second

    def samples(self, allowance: Allowance) -> int:
        affordable = allowance.fraction * self.effort * self.machine.seconds / self._seconds(self.cost)
        scale = self.effort**0.5  # the error of an estimate falls with the root of its samples
        return int(min(max(affordable, allowance.fewest * scale), allowance.most * scale))

    @property
    def batch_size(self) -> int:
        """A power of 2 whose backward fits. A GPU trains in half precision, and has room for twice the samples."""
        fitting = self.activation_bytes * (2 if self.machine is GPU else 1) / self.cost.bytes
        size = min(fitting, self.machine.batch_seconds / self._seconds(self.cost), self.largest_batch)
        return 1 << max(int(size), 1).bit_length() - 1

    @property
    def training_batch(self) -> int:
        return min(self.batch_size, self.machine.training_batch)

    @property
    def is_quick(self) -> bool:
        return self.effort < 1

    @property
    def affords_many_refits(self) -> bool:
        return not self.is_quick and self.samples(REFIT) >= int(REFIT.most * self.effort**0.5)

    @property
    def finalists(self) -> int:
        """How many of a planner's cuts are refitted and trained briefly, before one is chosen."""
        return 1 if self.is_quick else 2 + self.affords_many_refits

    def schedule(self, student: Cost, muon_macs: int, batch: int, samples: float, work: float = 1.0) -> Schedule:
        """For a recovery that has `samples` to draw on. A step is the teacher's forward, and three of the student's.

        `work` is that of a training sample, over that of the sample whose cost was counted. Muon needs under half of
        Adam's steps, so it is used unless its `muon_macs` would double their time.
        """
        machine = self.machine
        seconds = batch * work * (self._seconds(self.cost) + 3 * self._seconds(student))
        seconds += student.weight_bytes * 2 / machine.bytes_per_second
        seconds += (self.cost.ops + 3 * student.ops) * machine.seconds_per_op
        uses_muon = (added := muon_macs / machine.macs_per_second) <= seconds
        most = min(MOST_STEPS, MOST_PASSES * max(samples / batch, 2))  # fewer steps would have no trials of the rate
        steps = int(self.effort * min(machine.seconds / (seconds + uses_muon * added), most))
        return Schedule(steps, uses_muon, seeks_rate=not self.is_quick)
