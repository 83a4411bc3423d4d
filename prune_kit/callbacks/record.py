"""What a checkpoint holds of a run, beside the engine's state."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Record:
    """What a run remembers, as plain values under the names that a checkpoint gives them."""

    origin: tuple[int, int] | None = None  # the epoch and step at which pruning joined the run
    origin_seconds: float = 0.0  # the same moment, on the clock of max_time
    history: list[dict[str, Any]] = field(default_factory=list)
    chosen_batches: int = 0  # to refit on, where the user gave no number
    trains_first: bool = False  # whether the cut waits for the model to learn its task
    has_converged: bool = False  # whether EarlyStopping has ended that wait
    twins: dict[str, str] = field(default_factory=dict)  # the module's own copies of the network, and what they copy
    moving: dict[str, str] = field(default_factory=dict)  # those of them that are running averages
    # The "epoch" and "metrics" of the last score "before" any cut, the first "after" the target, and the one at the
    # "end". "control" is the score of a model that came to the run fully trained.
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)

    def start_again(self) -> None:
        """Reset the record for a fit that counts from step 0."""
        # After an earlier fit, the control describes the model that came to that one.
        self.scores = {key: score for key, score in self.scores.items() if key == "control" and self.origin is None}
        self.origin, self.history, self.has_converged = None, [], False

    def forget_scores_of_earlier_cuts(self) -> None:
        self.scores = {key: score for key, score in self.scores.items() if key in ("control", "before")}

    def note_score(self, epoch: int, progress: float, metrics: Mapping[str, float]) -> None:
        if not metrics:
            return
        score = {"epoch": epoch, "metrics": dict(metrics)}
        if progress < 1:
            self.scores.pop("after", None)
        if progress == 0:
            self.scores.pop("end", None)
            self.scores["before"] = score
        else:
            self.scores["end"] = score
        if progress == 1:
            self.scores.setdefault("after", score)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Record:
        record = cls(**{name: deepcopy(state[name]) for name in cls.__dataclass_fields__ if name in state})
        for row in () if "scores" in state else record.history:
            record.note_score(row["epoch"], row["progress"], row["metrics"])
        return record
