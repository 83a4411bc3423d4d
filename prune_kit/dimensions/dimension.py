"""What the planner, the callback and the reports know of a dimension."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from prune_kit.calibration.batches import Batches
from prune_kit.graph.groups import Protected
from prune_kit.graph.tape import Tape
from prune_kit.model.example import Example
from prune_kit.portable.configs import Configs
from prune_kit.surgery.plan import Plan

Level = Any  # how far a dimension is cut, as a hashable plain value. None is not at all.
Summary = Any  # a dimension's entry in `Pruner.summary()`
Table = list[tuple[str, str]]  # its first row is the header


@dataclass(frozen=True)
class Specimen:
    """The model to look at, and the `tape` of its small `example`. `limits` is `max_sparsity` by tensor."""

    model: nn.Module
    example: Example
    tape: Tape
    ignored: Collection[str]
    limits: Mapping[str, float]
    configs: Configs | None = None  # with portable=True


class Ladder:
    """Ever deeper levels, on the rungs from 1 to `rungs`. Rung 0 cuts nothing."""

    rungs: int

    def __init__(self, estimates: Mapping[Level, float], steps_short: Sequence[int]) -> None:
        self._levels, self._estimates = [None, *estimates], [1.0, *estimates.values()]
        self.rungs, self._steps_short = len(estimates), steps_short

    def level(self, rung: int) -> Level:
        return self._levels[rung]

    def estimate(self, rung: int) -> float:
        """About what fraction of the cost is left. It only guides the search, which measures what it picks."""
        return self._estimates[rung]

    @property
    def floor(self) -> float:
        """A fraction of the cost that no rung gets below."""
        return 0.0

    def stops(self, enough: int) -> list[int]:
        """The rungs that a mix starts from, if `enough` meets the target alone. That may lie beyond the last."""
        return [enough - steps for steps in self._steps_short if steps < enough]


class Dimension(ABC):
    """A structural cut with ordered levels. Building it finds what one model offers, and changes nothing."""

    option: ClassVar[str]
    """The word in `dimensions` that asks for it."""
    key: ClassVar[str]
    """Its entry in a summary."""
    state_key: ClassVar[str]
    """Its entry in a saved state."""
    unasked: ClassVar[Summary] = None
    """Its entry in the summary of a mix that leaves it out, if it has one."""
    removes_weights: ClassVar[bool] = False
    """If not, it does nothing for `keep_params` or `sparsity`."""
    is_live: ClassVar[bool] = False
    """Whether no mask can stand for it, so that it changes the live model before any shrink."""
    is_free: ClassVar[bool] = False
    """Whether it changes no output. Every mix then starts from its deepest level."""
    is_baseline: ClassVar[bool] = False
    """Whether a user could do it by hand. Every other cut then has to beat it."""
    recoverable: ClassVar[float] = 0.0
    """The fraction of its loss that training wins back, beyond what it wins back of any cut's."""

    protected: Sequence[Protected] = ()

    @abstractmethod
    def __init__(self, specimen: Specimen) -> None: ...

    def refuse(self, reason: str) -> None:
        self.protected = [Protected(self.option, (), 0, reason)]

    @property
    @abstractmethod
    def deepest(self) -> Level:
        """None if the model has nothing of this kind to cut."""

    def ladder(self, batches: Batches, cost: Callable[[Level], float], idle: Collection[str]) -> Ladder:
        """`cost` measures the fraction that a level leaves. The `idle` modules cost next to nothing in any mix."""
        return Ladder({self.deepest: cost(self.deepest)}, ())

    @abstractmethod
    def plan(self, level: Level) -> Plan: ...

    def zeroed(self, level: Level) -> list[str]:
        """The tensors whose zeros stand for the cut until the shrink."""
        return []

    def bypass(self, level: Level) -> Plan:
        """Where those zeros are not enough, the edits that switch the rest off in the live model."""
        return Plan()

    def to_state(self, level: Level) -> Any:
        return level

    @property
    def admissible(self) -> Any:
        """A saved level with all that `admit` would accept, if there is any."""
        return None

    def admit(self, saved: Any) -> bool:
        """Offer a saved level that a new run would refuse. Returns whether that changed what is offered."""
        return False

    @abstractmethod
    def from_state(self, saved: Any, applied: Plan) -> Level:
        """`applied` has the edits that the saved model has had. A LookupError names what can no longer be cut."""

    @abstractmethod
    def summary(self, level: Level, removed: Collection[str]) -> Summary:
        """Plain values, or None for no entry. The modules `removed` are gone."""

    @abstractmethod
    def phrase(self, level: Level) -> str:
        """A few words for a table's cell."""

    @staticmethod
    @abstractmethod
    def describe(summary: Summary) -> str | None:
        """A sentence on what was cut, if anything was."""

    @staticmethod
    def describe_reach(summary: Summary) -> str | Table:
        """What could be cut."""
        return ""
