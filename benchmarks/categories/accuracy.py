"""Top-1 on Fashion-MNIST's test set after pruning, against Torch-Pruning and against training from scratch.

`ACCURACY_CONTESTANTS` may pick some by name, such as `callback_from_random,speedup`. The dense models always train.
"""

import logging
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from statistics import mean

from benchmarks import contestants as run_by
from benchmarks.catalogue import Row, chosen, failure
from benchmarks.contestants import Case

NEEDS_GPU = True
SIDE_BY_SIDE = 12
SEEDS = {"resnet18": (0, 1, 2), "mobilenet_v2": (0,)}
FEWER_MACS_UNTRAINED = {"resnet18": (2.0, 4.2), "mobilenet_v2": (2.0,)}
# With our fine-tuning rate for each, which was chosen on a split of the training set.
FEWER_MACS_TRAINED = {"resnet18": {17.6: 0.05, 72.6: 0.1}, "mobilenet_v2": {17.6: 0.05}}
SPEEDUP = 3.0
# The longest first.
FROM_RANDOM = (run_by.callback_from_random, run_by.from_scratch)
FROM_DENSE = (
    *(run_by.distilled_from_dense, run_by.callback_from_dense, run_by.one_shot),
    *(run_by.ramp_from_dense, run_by.peer_from_dense, run_by.peer_one_shot),
)
AT_SPEEDUP = (run_by.speedup, run_by.peer_speedup)


def quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def wanted(contestants: Sequence[run_by.Contestant]) -> list[run_by.Contestant]:
    names = chosen("ACCURACY_CONTESTANTS", [each.__name__ for each in (*FROM_RANDOM, *FROM_DENSE, *AT_SPEEDUP)])
    return [each for each in contestants if each.__name__ in names]


def cases(dense: Case, contestants: Sequence[run_by.Contestant]) -> list[Case]:
    trained, untrained = FEWER_MACS_TRAINED[dense.arch], FEWER_MACS_UNTRAINED[dense.arch]
    return [
        dense._replace(contestant=contestant, target=target, rate=trained.get(target))
        for contestant in wanted(contestants)
        for target in (untrained if contestant in (run_by.one_shot, run_by.peer_one_shot) else trained)
    ]


def runs(folder: str) -> Iterator[Row]:
    bases = [Case(run_by.dense, arch, seed, folder) for arch, seeds in SEEDS.items() for seed in seeds]
    with ProcessPoolExecutor(SIDE_BY_SIDE, get_context("spawn"), quiet) as pool:
        first = bases + [case for base in bases for case in cases(base, FROM_RANDOM)]
        pending = {pool.submit(run_by.score, case): case for case in first}
        while pending:
            done = next(as_completed(pending))
            case = pending.pop(done)
            if error := done.exception():
                yield {"arch": case.arch, "contestant": case.contestant.__name__} | failure(error)
                continue
            yield done.result()
            if case in bases:
                pending |= {pool.submit(run_by.score, later): later for later in cases(case, FROM_DENSE)}

        # Timing needs the GPU to itself.
        timed = [case._replace(target=SPEEDUP) for case in bases if case.arch == "resnet18"]
        if tuned := [case._replace(contestant=each) for case in timed for each in wanted(AT_SPEEDUP)]:
            yield from pool.submit(run_by.prune_to_speedup, timed).result()
            yield from pool.map(run_by.score, tuned)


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
