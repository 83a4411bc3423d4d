"""The order in which residual branches are best removed."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack

from torch import nn
from tqdm.auto import tqdm

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.budget import BRANCHES
from prune_kit.calibration.judge import Judge
from prune_kit.model.copying import light_copy

# All branches share this many passes over the data, so that the work is linear in the depth.
PASSES, FEWEST_SAMPLES = 4, 4
SECOND_LOOKS = 2  # for each branch that goes
Switch = Callable[[nn.Module, int], AbstractContextManager[None]]  # a context in which that branch is switched off


def rank_branches(batches: Batches, without: Switch, savings: Sequence[float]) -> Iterator[int]:
    """Next is the branch that adds the least loss for what it saves, given those that have gone."""
    # Nothing is fitted here, so the larger part of the data can judge.
    total = min(PASSES * batches.samples, batches.budget.samples(BRANCHES) / (1 + SECOND_LOOKS / 2))
    judge = Judge(batches, batches.some(batches.fitted, max(total // len(savings), FEWEST_SAMPLES)), tf32=True)
    model, gone = light_copy(batches.reference), ExitStack()

    def loss_without(index: int) -> float:
        with without(model, index):
            return min(judge.loss(model), 1e30)

    first = [
        loss_without(index) for index in tqdm(range(len(savings)), "Ranking blocks", leave=False, delay=2, disable=None)
    ]
    queue, loss = [(after / savings[index], index, after) for index, after in enumerate(first)], 0.0
    heapq.heapify(queue)
    measured = set(range(len(savings)))
    while queue:
        # Removing one seldom makes another cheaper, so only the head of the queue needs measuring again.
        while queue[0][1] not in measured and len(measured) < SECOND_LOOKS:
            after = loss_without(index := queue[0][1])
            heapq.heapreplace(queue, ((after - loss) / savings[index], index, after))
            measured.add(index)
        queue.remove(best := min(entry for entry in queue if entry[1] in measured))
        heapq.heapify(queue)
        _, index, loss = best
        gone.enter_context(without(model, index))
        measured = set()
        yield index
