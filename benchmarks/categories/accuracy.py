"""Top-1 on Fashion-MNIST's test set after pruning, against Torch-Pruning and against training from scratch."""

import logging
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing import get_context
from statistics import mean

from benchmarks import contestants as run_by
from benchmarks.catalogue import Row
from benchmarks.contestants import Case

NEEDS_GPU = True
SIDE_BY_SIDE = 12
SEEDS = {"resnet18": (0, 1, 2), "mobilenet_v2": (0,)}
FEWER_MACS_UNTRAINED = {"resnet18": (2.0, 4.2), "mobilenet_v2": (2.0,)}
# With our fine-tuning rate for each, which was chosen on a split of the training set.
FEWER_MACS_TRAINED = {"resnet18": {17.6: 0.05, 72.6: 0.1}, "mobilenet_v2": {17.6: 0.05}}
SPEEDUP = 3.0


def quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def runs(folder: str) -> Iterator[Row]:
    bases = [Case(run_by.dense, arch, seed, folder) for arch, seeds in SEEDS.items() for seed in seeds]

    def cases(ratios: dict, *contestants: run_by.Contestant) -> list[Case]:
        return [
            base._replace(contestant=contestant, target=target, rate=FEWER_MACS_TRAINED[base.arch].get(target))
            for contestant in contestants
            for base in reversed(bases)  # the slower architecture first
            for target in ratios[base.arch]
        ]

    with get_context("spawn").Pool(SIDE_BY_SIDE, quiet) as pool:
        yield from pool.imap_unordered(run_by.score, bases)
        others = cases(FEWER_MACS_TRAINED, run_by.callback_from_dense, run_by.callback_from_random, run_by.from_scratch)
        others += cases(FEWER_MACS_UNTRAINED, run_by.one_shot)
        others.sort(key=lambda case: case.contestant not in (run_by.callback_from_dense, run_by.one_shot))
        others += cases(FEWER_MACS_TRAINED, run_by.peer_from_dense) + cases(FEWER_MACS_UNTRAINED, run_by.peer_one_shot)
        yield from pool.imap_unordered(run_by.score, others)

        # Timing needs the GPU to itself.
        timed = [base._replace(target=SPEEDUP) for base in bases if base.arch == "resnet18"]
        yield from pool.apply(run_by.prune_to_speedup, [timed])
        both = (run_by.speedup, run_by.peer_speedup)
        yield from pool.imap_unordered(run_by.score, [case._replace(contestant=c) for case in timed for c in both])


def run() -> Iterator[Row]:
    by_case = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for row in runs(folder):
            yield row
            if "top1" in row:
                by_case[row["arch"], row["target"], row["contestant"]].append(row)
    for (arch, target, contestant), rows in sorted(by_case.items()):
        scores = [row["top1"] for row in rows]
        row = {"arch": arch, "target": target, "contestant": contestant, "seeds": len(rows)}
        row["fewer_macs"] = mean(each["fewer_macs"] for each in rows)
        yield row | {"mean_top1": mean(scores), "lowest": min(scores), "highest": max(scores)}
