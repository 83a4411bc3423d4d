"""The search from a budget to the mix of dimensions and widths that moves the outputs least."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache, cached_property, partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from prune_kit.calibration.judge import Judge
from prune_kit.dimensions.dimension import Dimension, Ladder, Level
from prune_kit.importance.criteria import Criterion
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.planning.choice_costs import ChoiceCosts
from prune_kit.planning.choices import Choice, Dimensions
from prune_kit.planning.ranking import Ranking
from prune_kit.recovery.repair import Repair, Repaired

FINALIST_LOSS = 2.5  # times the best cut's loss. Cuts recover unequally, but not by more than that.
WORST_GUESS_AT_WIDTHS = 1.25  # times the best loss so far. Widths whose optimistic guess loses more are not timed.
WORST_GUESS_AT_A_MIX = 1.6  # the same for a mix, whose guess may err on either side


class Candidate(NamedTuple):
    choice: Choice
    repaired: Repaired


class Planner:
    """Finds the best cut for a budget. It caches scores, timings and losses. With `trains_on`, training follows."""

    def __init__(
        self,
        dimensions: Dimensions,
        costs: ChoiceCosts,
        repair: Repair,
        criterion: Criterion,
        inputs: ScoringInputs,
        *,
        trains_on: bool = False,
    ) -> None:
        self._dimensions, self._costs, self._repair, self._batches = dimensions, costs, repair, repair.batches
        self._criterion, self._inputs = criterion, inputs
        self._recovers, self._trains_on = dimensions.options.recover != 0, trains_on
        self._losses: dict[Choice, float] = {}  # before any recovery
        self._checked: dict[float, np.ndarray] = {}  # by budget
        self._latest: Candidate | None = None
        self.judge = Judge(self._batches)
        self.compared: list[tuple[Choice, float]] = []
        """The candidates for the latest budget, each with the loss that it is ranked by."""

    def best(self, budget: float, *, is_last: bool = False) -> Candidate:
        """Every candidate has been counted or timed within `budget`, a fraction of the dense cost.

        The result is refitted, and ready for its recovery. `is_last` says that no other cut follows.
        """
        self._costs.check_reach(budget)
        repair, finalists, self.compared = self._repair, list[Candidate](), []
        narrows = budget < 1 and bool(self._dimensions.widths) and not self._baseline_will_do(budget)
        if narrows and not self._fits(self._free, budget):
            self._step_losses(budget)  # scoring takes the most memory, so it comes before any finalist is held
        baseline = self.baseline(budget) if budget < 1 else None
        if baseline and self._fits(faster := Choice(baseline.levels | self._free.levels), budget):
            baseline = faster  # with the same outputs
        with tqdm(desc="Comparing cuts", unit="cut", leave=False, delay=2, disable=None) as progress:
            for choice in self._choices(budget, baseline, narrows):
                if all(choice != earlier for earlier, _ in self.compared):
                    finalists.append(self._candidate(choice))
                    self.compared.append((choice, self._expected_loss(choice)))
                    finalists = self._shortlist(finalists, baseline)
                    progress.update()
        self._latest = None
        waiting = [place for place, one in enumerate(finalists) if one.repaired.awaits_refit]
        for place in waiting:
            choice, start = finalists[place]
            finalists[place] = Candidate(choice, repair.refitted(start, is_last=is_last and place == waiting[-1]))
            del start  # its model may be large
        return min(finalists, key=self._final_rank) if len(finalists) > 1 else finalists[0]

    def _baseline_will_do(self, budget: float) -> bool:
        """Whether a quick cut may leave the widths alone. They are slow to time, and seldom beat a sound resize."""
        is_hurried = self._batches.budget.is_quick and self._dimensions.options.speedup
        if not (is_hurried and (baseline := self.baseline(budget))):
            return False
        drift = self.judge.drift(self._candidate(baseline).repaired.model)
        return drift is not None and not any(output.is_poor for output in drift.outputs)

    def _candidate(self, choice: Choice) -> Candidate:
        if self._latest is None or self._latest.choice != choice:
            self._latest = None  # its model may be large
            cut = self._dimensions.cut(choice, self.keep(choice), self._batches.reference)
            self._latest = Candidate(choice, self._repair.compensated(cut))
            self._losses[choice] = self._latest.repaired.loss
        return self._latest

    def _loss(self, choice: Choice) -> float:
        return self._losses[choice] if choice in self._losses else self._candidate(choice).repaired.loss

    def _recoverable(self, choice: Choice) -> float:
        """The part of the choice's loss that training should win back, beyond what it wins back for any cut."""
        if not (self._recovers or self._trains_on):
            return 0.0
        parts = [(one, Choice().at(one, level)) for one, level in self._dimensions.chosen(choice) if one.recoverable]
        return sum(one.recoverable * min(self._loss(alone), self._loss(choice)) for one, alone in parts)

    def _expected_loss(self, choice: Choice) -> float:
        """The loss that candidates are ranked by: the measured one, less the part that training should win back."""
        recoverable = self._recoverable(choice)
        return self._loss(choice) - recoverable if recoverable < float("inf") else recoverable

    def _final_rank(self, candidate: Candidate) -> tuple[float, float]:
        """Its shortfall and loss, after a brief recovery if one is to follow and the budget has time for it."""
        start = candidate.repaired
        tried = start if self._batches.budget.is_quick else self._repair.recovered(start, briefly=True)
        loss = tried.loss if self._recovers else tried.loss - self._recoverable(candidate.choice)
        return self._repair.shortfall(tried), loss

    def _shortlist(self, candidates: list[Candidate], baseline: Choice | None) -> list[Candidate]:
        """The best few candidates, and always the baseline, which any other cut has to beat."""
        ranked = sorted(candidates, key=lambda one: self._expected_loss(one.choice))
        limit, count = FINALIST_LOSS * self._expected_loss(ranked[0].choice), self._batches.budget.finalists
        return [
            one
            for place, one in enumerate(ranked)
            if not place or (place < count and self._expected_loss(one.choice) <= limit) or one.choice == baseline
        ]

    @cached_property
    def _free(self) -> Choice:
        """The cuts that save some cost and change no output. Every mix starts from them."""
        choice = Choice(frozenset((one.key, one.deepest) for one in self._dimensions.offered if one.is_free))
        return choice if self._costs.fraction(choice) < self._costs.fraction(Choice()) else Choice()

    @cached_property
    def _ladders(self) -> dict[Dimension, Ladder]:
        def cost(dimension: Dimension, level: Level) -> float:
            return self._costs.rough_fraction(Choice().at(dimension, level))

        idle, offered = self._dimensions.skipping(self._free).idle, self._dimensions.offered
        return {one: one.ladder(self._batches, partial(cost, one), idle) for one in offered if not one.is_free}

    def _at(self, start: Choice, dimension: Dimension, rung: int) -> Choice:
        return start.at(dimension, self._ladders[dimension].level(rung))

    def baseline(self, budget: float) -> Choice | None:
        """The mildest cut within the budget that a user could make by hand."""
        for dimension in (one for one in self._ladders if one.is_baseline):
            if rung := self._enough(Choice(), dimension, budget):
                return self._at(Choice(), dimension, rung)
        return None

    def _choices(self, budget: float, baseline: Choice | None, narrows: bool) -> Iterator[Choice]:
        """Each dimension alone, and mixes in which one stops short and the next makes up the rest."""
        if budget >= 1:
            yield Choice()
            return
        free, stops = self._free, dict[Dimension, list[int]]()
        yield from filter(None, [baseline])
        for dimension in sorted(self._ladders, key=lambda one: not one.is_baseline):
            ladder, rung = self._ladders[dimension], self._enough(free, dimension, budget)
            if rung is not None:
                yield self._at(free, dimension, rung)
            stops[dimension] = ladder.stops(ladder.rungs + 1 if rung is None else rung)
        order = list(self._ladders)
        for first, second in pairwise(order):
            for start in (self._at(free, first, rung) for rung in stops[first]):
                if self._may_win(start, second, budget) and (rung := self._enough(start, second, budget)) is not None:
                    yield self._at(start, second, rung)
        smallest = self._dimensions.smallest()
        if narrows:
            yield from self._with_widths(stops, budget, baseline)
            if not self.compared:
                smallest = (
                    self._costs.narrowed(smallest._replace(kept=None), budget, self._step_losses(budget)) or smallest
                )
        if not self.compared:
            yield smallest

    def _with_widths(
        self, stops: Mapping[Dimension, list[int]], budget: float, baseline: Choice | None
    ) -> Iterator[Choice]:
        """Widths are slow to time. So the baseline's milder stops are narrowed only while each beats all before it."""

        @cache
        def narrowed(start: Choice) -> Choice | None:
            is_tried = not self._fits(start, budget) and self._is_worth_narrowing(start, budget)
            return self._costs.narrowed(start, budget, self._step_losses(budget)) if is_tried else None

        for one, own in stops.items():
            rungs = own[: 1 if self._batches.budget.is_quick else None] if one.is_baseline else own[:2]
            for rung in (rung for rung in rungs if rung >= 0 and (one.is_baseline or not baseline)):
                if choice := narrowed(self._at(self._free, one, rung)):
                    yield choice
                if one.is_baseline and not (choice and choice == min(self.compared, key=itemgetter(1))[0]):
                    break
        yield from filter(None, [narrowed(self._free)])

    def _may_win(self, start: Choice, dimension: Dimension, budget: float) -> bool:
        """A timing may take a compile, so a mix is first judged at the rung that it is likely to need."""
        if not (self.compared and self._dimensions.options.speedup):
            return True
        rung = self._guess(start, dimension, budget, 0)
        if rung is None or not self._dimensions.runs(mix := self._at(start, dimension, rung)):
            return False
        return self._expected_loss(mix) <= WORST_GUESS_AT_A_MIX * min(loss for _, loss in self.compared)

    def _is_worth_narrowing(self, start: Choice, budget: float) -> bool:
        if not self.compared or not (guess := self._costs.guess_narrowed(start, budget, self._step_losses(budget))):
            return True
        return self._expected_loss(guess) <= WORST_GUESS_AT_WIDTHS * min(loss for _, loss in self.compared)

    def _fits(self, choice: Choice, budget: float) -> bool:
        return self._dimensions.runs(choice) and self._costs.fraction(choice, budget) <= budget

    def _guess(self, start: Choice, dimension: Dimension, budget: float, known: int) -> int | None:
        """The first rung that should be enough, going by the cost at the rung `known`. None if none can be."""
        ladder, fraction = self._ladders[dimension], self._costs.fraction(self._at(start, dimension, known))
        if not known and fraction * ladder.floor > budget:
            return None
        rungs = range(known, ladder.rungs + 1)
        return next(
            (n for n in rungs if fraction * ladder.estimate(n) <= budget * ladder.estimate(known)), ladder.rungs
        )

    def _enough(self, start: Choice, dimension: Dimension, budget: float) -> int | None:
        """The first rung that brings `start` within the budget.

        It starts at a guess, since each check may be a timing.
        """
        rung, missed = self._guess(start, dimension, budget, 0), -1
        while rung is not None and not self._fits(self._at(start, dimension, rung), budget):
            if rung == self._ladders[dimension].rungs or not self._dimensions.runs(self._at(start, dimension, rung)):
                return None
            missed, rung = rung, max(self._guess(start, dimension, budget, rung) or 0, rung + 1)
        while rung and rung - 1 > missed and self._milder_fits(start, dimension, budget, rung):
            rung -= 1
        return rung

    def _milder_fits(self, start: Choice, dimension: Dimension, budget: float, rung: int) -> bool:
        """Where a timing is slow, a rung that is all but sure to miss is not timed."""
        if self._costs.is_slow:
            ladder, fraction = self._ladders[dimension], self._costs.fraction(self._at(start, dimension, rung))
            if fraction * (ladder.estimate(rung - 1) / ladder.estimate(rung)) ** 0.8 > budget:
                return False
        return self._fits(self._at(start, dimension, rung - 1), budget)

    @cached_property
    def _scores(self) -> np.ndarray:
        assert self._dimensions.widths is not None
        return self._dimensions.widths.scores(self._criterion, self._inputs)

    def _step_losses(self, budget: float) -> np.ndarray:
        widths = self._dimensions.widths
        assert widths is not None
        if budget not in self._checked:
            scores = widths.checked(self._scores, self._criterion, self._repair, budget)
            self._checked[budget] = widths.losses(self._criterion, scores)
        return self._checked[budget]

    def keep(self, choice: Choice) -> np.ndarray | None:
        """Which units stay."""
        if not ((widths := self._dimensions.widths) and choice.kept):
            return None
        return Ranking(widths.graph).highest(widths.order(self._scores), np.array(choice.kept))
