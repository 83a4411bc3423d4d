"""The ways of getting a small Fashion-MNIST model that the accuracy category compares."""

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn

import prune_kit
from benchmarks import fashion
from benchmarks.catalogue import Row, wall_times
from benchmarks.peer import peer_at_macs, peer_pruned, reinitialised
from prune_kit.callbacks import PruningCallback
from prune_kit.graph.tracer import count_macs

Contestant = Callable[["Case"], nn.Module]
DENSE_EPOCHS, TUNING_EPOCHS = 15, 5
RATE, PEER_RATE = 0.2, 0.05
CALIBRATION_BATCHES = 4
TIMED_BATCH = 4096


class Case(NamedTuple):
    """`target` is the factor of fewer MACs, or the speed-up. Runs hand models on through `folder`."""

    contestant: Contestant
    arch: str
    seed: int
    folder: str
    target: float = 1.0
    rate: float | None = None

    def path(self, name: str) -> Path:
        return Path(self.folder, f"{name}-{self.arch}-{self.seed}.pt")

    def untrained(self) -> nn.Module:
        return fashion.network(self.arch, self.seed)

    def saved(self, name: str = "dense") -> nn.Module:
        return torch.load(self.path(name), weights_only=False)

    def fit(self, model: nn.Module, epochs: int, rate: float, *callbacks: PruningCallback) -> nn.Module:
        data = fashion.Shuffled(*fashion.images_and_labels(True), self.seed)
        return fashion.fit(model, data, epochs, rate, callbacks)


def images(count: int) -> Tensor:
    return fashion.normalised(fashion.images_and_labels(True)[0][:count])


def calibration() -> tuple[Tensor, ...]:
    return images(CALIBRATION_BATCHES * fashion.BATCH).split(fashion.BATCH)


def score(case: Case) -> Row:
    torch.cuda.empty_cache()  # a worker would otherwise hold on to its largest run's memory
    model = case.contestant(case)
    return {
        "arch": case.arch,
        "target": case.target,
        "contestant": case.contestant.__name__,
        "seed": case.seed,
        "fewer_macs": count_macs(case.untrained(), images(1)) / count_macs(model, images(1)),
        "top1": fashion.accuracy(model, *fashion.images_and_labels(False)),
    }


def dense(case: Case) -> nn.Module:
    model = case.fit(case.untrained(), DENSE_EPOCHS, RATE)
    torch.save(model, case.path("dense"))
    return model


def one_shot(case: Case) -> nn.Module:
    return prune_kit.prune(case.saved(), images(1), calibration(), keep_macs=1 / case.target)


def peer_one_shot(case: Case) -> nn.Module:
    model = peer_at_macs(case.saved(), images(1), case.target)
    torch.optim.swa_utils.update_bn(calibration(), model)
    return model


def _pruning(case: Case, **options: float) -> PruningCallback:
    # The shrink only saves time: training goes on as it would with the masks.
    return PruningCallback(keep_macs=1 / case.target, shrink_at_target=True, verbose=False, **options)


def callback_from_dense(case: Case) -> nn.Module:
    return case.fit(case.saved(), TUNING_EPOCHS, case.rate, _pruning(case))


def distilled_from_dense(case: Case) -> nn.Module:
    return case.fit(case.saved(), TUNING_EPOCHS, case.rate, _pruning(case, distill=2.0))


def ramp_from_dense(case: Case) -> nn.Module:
    return case.fit(case.saved(), TUNING_EPOCHS, case.rate, _pruning(case, calibration_batches=0))


def peer_from_dense(case: Case) -> nn.Module:
    return case.fit(peer_at_macs(case.saved(), images(1), case.target), TUNING_EPOCHS, PEER_RATE)


def callback_from_random(case: Case) -> nn.Module:
    return case.fit(case.untrained(), DENSE_EPOCHS + TUNING_EPOCHS, RATE, _pruning(case))


def from_scratch(case: Case) -> nn.Module:
    model = reinitialised(peer_at_macs(case.untrained(), images(1), case.target))
    return case.fit(model, DENSE_EPOCHS + TUNING_EPOCHS, RATE)


def prune_to_speedup(cases: list[Case]) -> list[Row]:
    """Save both tools' models at the target, in bf16 on a large batch, and time them again."""
    os.environ["PRUNE_KIT_CACHE"] = cases[0].folder
    batch = images(TIMED_BATCH).to(torch.bfloat16, memory_format=torch.channels_last)

    @torch.no_grad()
    def speedups(*models: nn.Module) -> list[float]:
        calls = {str(i): partial(copy.deepcopy(model).bfloat16().eval(), batch) for i, model in enumerate(models)}
        first, *rest = map(median, wall_times(calls, rounds=2, calls=3).values())
        return [first / time for time in rest]

    # Rounded widths make the peer's speed jump about, so it gets the widest of many tries that is nearly as fast.
    first = cases[0].saved()
    ratios = [share / 64 for share in range(32, 57, 2)]
    found = speedups(first, *(peer_pruned(first, images(1), ratio, 8) for ratio in ratios))
    ratio = next((ratio for ratio, speed in zip(ratios, found) if speed >= 0.97 * cases[0].target), ratios[-1])
    rows = []
    for case in cases:
        model = case.saved()
        ours = prune_kit.prune(copy.deepcopy(model).bfloat16(), batch, calibration(), speedup=case.target).float()
        theirs = peer_pruned(model, images(1), ratio, 8)
        torch.save(ours, case.path("ours"))
        torch.save(theirs, case.path("theirs"))
        rows.append({"seed": case.seed} | dict(zip(("speedup", "peer_speedup"), speedups(model, ours, theirs))))
    return rows


def speedup(case: Case) -> nn.Module:
    return case.fit(case.saved("ours"), TUNING_EPOCHS, PEER_RATE)


def peer_speedup(case: Case) -> nn.Module:
    return case.fit(case.saved("theirs"), TUNING_EPOCHS, PEER_RATE)
