"""The search from a budget to the mix of image size, blocks and widths that moves the outputs least."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from prune_kit.importance.branches import rank_branches
from prune_kit.importance.criteria import Criterion
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.model.naming import is_within, named_tensors
from prune_kit.planning.choices import Choice, Dimensions
from prune_kit.planning.prices import Prices
from prune_kit.planning.ranking import Ranking
from prune_kit.recovery.repair import Cut, Repair, Repaired
from prune_kit.surgery.masks import ChannelMasks
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.slicing import slicing

LARGER_SIZES = (1, 2, 4)  # steps up from the size that is enough alone
FINALIST_LOSS = 2.5  # times the best cut's. Cuts recover unequally, but not by more than that.
HOPELESS = 1.25  # widths are not timed if even a hopeful guess at them loses this much more than the best so far


class Candidate(NamedTuple):
    choice: Choice
    repaired: Repaired


class Planner:
    """Scores, timings and the order of the branches are kept, so that further budgets cost less."""

    def __init__(
        self, dimensions: Dimensions, prices: Prices, repair: Repair, criterion: Criterion, inputs: ScoringInputs
    ) -> None:
        self._dimensions, self._prices, self._repair, self._batches = dimensions, prices, repair, repair.batches
        self._criterion, self._inputs = criterion, inputs
        self._order: list[int] = []
        self._ranking = self._rank_branches()
        self.compared: list[tuple[Choice, float]] = []
        """The candidates for the latest budget, each with its loss before any recovery."""

    def best(self, budget: float, *, recover: bool = True) -> Candidate:
        """Every candidate has been counted or timed within `budget`, a share of the dense cost."""
        self._prices.check_reach(budget)
        repair, finalists, self.compared = self._repair, list[Candidate](), []
        resized = self.resized(budget) if budget < 1 else None
        if resized and self._fits(faster := self._free._replace(size=resized.size), budget):
            resized = faster  # with the same outputs
        with tqdm(desc="Comparing cuts", unit="cut", leave=False, delay=2, disable=None) as progress:
            for choice in self._choices(budget, resized):
                if all(choice != earlier for earlier, _ in self.compared):
                    finalists.append(self._candidate(choice))
                    self.compared.append((choice, _loss(finalists[-1])))
                    finalists = _shortlist(finalists, resized, self._batches.budget.finalists)
                    progress.update()
        finalists[:] = (Candidate(choice, repair.refitted(start)) for choice, start in finalists)
        choice, start = min(finalists, key=self._loss_after_a_trial) if len(finalists) > 1 else finalists[0]
        finalists.clear()
        return Candidate(choice, repair.recovered(start) if recover else start)

    def _loss_after_a_trial(self, candidate: Candidate) -> float:
        return self._repair.recovered(candidate.repaired, briefly=True).loss

    def _candidate(self, choice: Choice) -> Candidate:
        return Candidate(choice, self._repair.compensated(self.cut(choice)))

    @cached_property
    def _free(self) -> Choice:
        """What saves something and changes no output. Every mix starts from it."""
        choice = Choice(first_token=bool(self._dimensions.first_token_modules))
        return choice if self._prices.share(choice) < self._prices.share(Choice()) else Choice()

    def resized(self, budget: float, start: Choice | None = None) -> Choice | None:
        """The largest image that is enough alone, or with `start`."""
        sizes = [(start or Choice())._replace(size=size) for size in self._dimensions.sizes]
        if not sizes:
            return None
        guess = sum(math.prod(size) > budget * math.prod(self._dimensions.image) for size in self._dimensions.sizes)
        found = self._first_within(budget, sizes.__getitem__, len(sizes), guess)
        return None if found is None else sizes[found]

    def _choices(self, budget: float, resized: Choice | None) -> Iterator[Choice]:
        """Each dimension alone, and mixes in which one stops short and another makes up the rest."""
        if budget >= 1:
            yield Choice()
            return
        free, enough = self._free, self.resized(budget, self._free)
        sizes = [free._replace(size=size) for size in self._dimensions.sizes]
        anchor = sizes.index(enough) if enough else len(sizes)
        larger = [sizes[anchor - steps] for steps in LARGER_SIZES if 0 <= anchor - steps < len(sizes)]
        blocks = self._with_branches(free, budget)
        yield from filter(None, [resized, enough, blocks, *(self._with_branches(start, budget) for start in larger)])
        smallest = self._dimensions.smallest()
        if self._dimensions.widths:
            count = len(blocks.branches) if blocks else len(self._dimensions.branches) + 1
            fewer = [] if resized else [self._first_branches(free, number) for number in (count - 1, count // 2)]
            for start in dict.fromkeys([*larger[:1], *fewer, free]):
                if not self._fits(start, budget) and self._is_worth_narrowing(start, budget):
                    yield from filter(None, [self._prices.narrowed(start, budget, self._ranked_units[1])])
            if not self.compared:
                smallest = (
                    self._prices.narrowed(smallest._replace(kept=None), budget, self._ranked_units[1]) or smallest
                )
        if not self.compared:
            yield smallest

    def _is_worth_narrowing(self, start: Choice, budget: float) -> bool:
        if not self.compared or not (guess := self._prices.hoped_for(start, budget, self._ranked_units[1])):
            return True
        return _loss(self._candidate(guess)) <= HOPELESS * min(loss for _, loss in self.compared)

    def _fits(self, choice: Choice, budget: float) -> bool:
        return self._prices.share(choice, budget) <= budget

    def _first_within(self, budget: float, choice: Callable[[int], Choice], count: int, guess: int) -> int | None:
        """Among `count` ever cheaper choices. It walks from a guess, since each look may be a timing."""
        index = min(guess, count - 1)
        if self._fits(choice(index), budget):
            while index > 0 and self._fits(choice(index - 1), budget):
                index -= 1
            return index
        return next((later for later in range(index + 1, count) if self._fits(choice(later), budget)), None)

    def _with_branches(self, start: Choice, budget: float) -> Choice | None:
        """`start` without the fewest branches that bring it within the budget."""
        count, share = len(self._dimensions.branches), self._prices.share(start)
        if not count or share * (1 - 1.2 * sum(self._savings)) > budget:
            return None
        guess, left = 0, 1.0
        while guess < count and share * left > budget:
            guess += 1
            left = 1 - sum(self._savings[index] for index in self._first_branches(start, guess).branches)
        found = self._first_within(budget, partial(self._first_branches, start), count + 1, guess)
        return None if found is None else self._first_branches(start, found)

    def _first_branches(self, start: Choice, count: int) -> Choice:
        try:
            self._order += islice(self._ranking, max(0, count - len(self._order)))
        except BaseException:  # that ends the generator, and a search goes on to other budgets
            self._order, self._ranking = [], self._rank_branches()
            raise
        return start._replace(branches=tuple(sorted(self._order[:count])))

    @cached_property
    def _savings(self) -> list[float]:
        """Each branch's share of the dense cost. Branches of a kind are priced together, which noise blurs less."""
        branches, kinds = self._dimensions.branches, defaultdict(list)
        for index, branch in enumerate(branches):
            kinds[branch.kind].append(index)
        each = {kind: (1 - self._prices.share(Choice(None, tuple(own)))) / len(own) for kind, own in kinds.items()}
        idle = self._dimensions.skipping(self._free).idle
        return [max(0 if is_within(branch.name, idle) else each[branch.kind], 1e-4) for branch in branches]

    def _rank_branches(self) -> Iterator[int]:
        yield from rank_branches(self._batches, [branch.tensors for branch in self._dimensions.branches], self._savings)

    @cached_property
    def _ranked_units(self) -> tuple[np.ndarray, np.ndarray]:
        assert self._dimensions.widths is not None
        return self._dimensions.widths.ranked(self._criterion, self._inputs)

    def keep(self, choice: Choice) -> np.ndarray | None:
        """Which units stay."""
        widths = self._dimensions.widths
        return (
            Ranking(widths.graph).highest(self._ranked_units[0], np.array(choice.kept))
            if widths and choice.kept
            else None
        )

    def cut(self, choice: Choice) -> Cut:
        dimensions, device, tensors = self._dimensions, self._batches.device, named_tensors(self._batches.reference)
        masks = [
            (name, torch.zeros([1] * tensors[name].ndim, dtype=torch.bool, device=device))
            for index in choice.branches
            for name in dimensions.branches[index].tensors
        ]
        narrowing = Plan()
        if dimensions.widths and (keep := self.keep(choice)) is not None:
            narrowing = slicing(dimensions.widths.graph, keep, self._batches.reference)
            layout = ChannelMasks(dimensions.widths.graph)
            masks += zip(layout.names, layout.views(layout.flat(keep).to(device)))
        return Cut(masks, dimensions.resizing(choice), dimensions.removal(choice), narrowing)


def _loss(candidate: Candidate) -> float:
    return candidate.repaired.loss


def _shortlist(candidates: list[Candidate], resized: Choice | None, count: int) -> list[Candidate]:
    """The resize alone always stays, as what any other cut has to beat."""
    ranked = sorted(candidates, key=_loss)
    limit = FINALIST_LOSS * _loss(ranked[0])
    return [one for place, one in enumerate(ranked) if (place < count and _loss(one) <= limit) or one.choice == resized]
