"""Six tasks with no labels: the task that is inferred, the true metric, and how well the reported one ranks cuts.

`TASKS_ROWS` may pick rows, such as `minilm,imdn-ranks`. benchmarks/cuts.py lists the other variables.
"""

from collections.abc import Iterator, Sequence

from scipy.stats import spearmanr

from benchmarks import subjects
from benchmarks.catalogue import Row, chosen, data_folder
from benchmarks.cuts import Case, rows_of, with_pruner

NEEDS_GPU = False


def ladder(*fractions: float) -> list[dict]:
    """Cuts from light to heavy. Every second one may use all dimensions, so that they differ in kind too.

    They get no recovery, which leaves a wide range of losses to rank.
    """
    return [
        {"keep_macs": kept, "recover": 0} | ({"dimensions": "all"} if at % 2 else {})
        for at, kept in enumerate(fractions)
    ]


CASES = {
    "unet": Case("unet", [{"keep_macs": 0.5, "dimensions": "all"}], [256]),
    "detr": Case("detr", [{"keep_macs": 0.8, "dimensions": "all"}], [288]),
    "distilbert": Case("distilbert", [{"keep_macs": 0.5}], [3], samples=512),
    "minilm": Case("minilm", [{"keep_macs": 0.5, "dimensions": "all"}], [3]),
    "distilgpt2": Case(
        "distilgpt2", [{"keep_macs": 0.75}, {"keep_macs": 0.75, "dimensions": "all"}], [5, 3], samples=32
    ),
    "imdn": Case("imdn", [{"keep_macs": 0.5}, {"keep_macs": 0.1}], ["bicubic"]),
    "unet-ranks": Case("unet", ladder(0.8, 0.6, 0.4, 0.25, 0.15, 0.08)),
    "detr-ranks": Case("detr", [cut | {"effort": "quick"} for cut in ladder(0.9, 0.8, 0.7, 0.6, 0.5, 0.4)]),
    "distilbert-ranks": Case("distilbert", ladder(0.8, 0.5, 0.3, 0.2, 0.12, 0.06)),
    "minilm-ranks": Case("minilm", ladder(0.8, 0.5, 0.3, 0.2, 0.12, 0.06)),
    # The output layer, which stays whole, has nearly half of the MACs.
    "distilgpt2-ranks": Case("distilgpt2", ladder(0.95, 0.88, 0.8, 0.72, 0.65, 0.58), samples=32),
    "imdn-ranks": Case("imdn", ladder(0.8, 0.6, 0.4, 0.25, 0.15, 0.08)),
}


def rank_correlation(case: Case, cuts: Sequence[Row]) -> float:
    """Spearman's, between the reported and the true metric. At 1, both put the cuts in the same order."""
    subject = subjects.load(case.subject, data_folder())
    true = [row[subject.metric] * (1 if subject.higher_is_better else -1) for row in cuts]
    return float(spearmanr([row["reported"] for row in cuts], true).statistic)


def run() -> Iterator[Row]:
    if not data_folder():
        yield {"skipped": "BENCHMARK_DATA names no folder"}
        return
    for name in chosen("TASKS_ROWS", list(CASES)):
        case, cuts = CASES[name], []
        for row in rows_of(name, case, with_pruner):
            yield row
            if "reported" in row:
                cuts.append(row)
        if len(cuts) > 2:
            yield {"row": name, "cuts": len(cuts), "rank_correlation": rank_correlation(case, cuts)}
