"""Top-1 on CIFAR-10 from a pretrained backbone or from random weights, beside the dense run, smaller images and a peer.

`CIFAR10` names a folder with train/ and test/, each with a folder for each class. The other variables are optional:

    TRANSFER_ROWS=half,vit            out of the keys of ROWS
    TRANSFER_SEEDS=0,1
    TRANSFER_CONTESTANTS=callback     out of dense, callback, resized and peer (Torch-Pruning)
    TRANSFER_OPTIONS='[{}, {"distill": 1}]'   further options of the callback, with a run for each entry
    TRANSFER_HELD_OUT=1               score on 5,000 training images that no run trains on, to choose such options
"""

import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import cifar
from benchmarks.catalogue import Row, chosen, device_times, failure
from benchmarks.categories.accuracy import quiet
from benchmarks.peer import peer_at_macs, peer_pruned, reinitialised
from benchmarks.resized import Resized
from prune_kit.callbacks import PruningCallback
from prune_kit.graph.tracer import count_macs
from prune_kit.reporting.text import describe_cut
from prune_kit.runtimes.runtime import Runtime
from prune_kit.runtimes.timing import Clock

NEEDS_GPU = True
SIDE_BY_SIDE = 6
RESNET = cifar.Recipe("resnet50", True, samples=20_000, size=128, batch=256, epochs=4, rate=1e-3)
VIT = cifar.Recipe("vit_b", True, samples=20_000, size=224, batch=256, epochs=4, rate=1e-4)
RANDOM = cifar.Recipe("resnet18", False, samples=50_000, size=32, batch=512, epochs=20, rate=0.2)
# The recipe, the callback's options, the share of the MACs that the peer keeps, and an image size of about that speed.
ROWS: dict[str, tuple[cifar.Recipe, dict[str, Any], float, int]] = {
    "random": (RANDOM, {"keep_macs": 1 / 16, "shrink_at_target": True}, 1 / 16, 20),
    "half": (RESNET, {"keep_macs": 0.5}, 0.5, 112),
    "quarter": (RESNET, {"keep_macs": 0.25}, 0.25, 80),
    "blocks": (RESNET, {"speedup": 1.5, "dimensions": ["channels", "blocks"]}, 0.35, 96),
    "vit": (VIT, {"speedup": 1.5, "dimensions": "all", "shrink_at_target": True}, 0.6, 176),
}
TIMED_PIXELS = 1024 * 128**2


class Case(NamedTuple):
    row: str
    contestant: str
    seed: int
    recipe: cifar.Recipe
    options: dict[str, Any]

    @property
    def is_timed(self) -> bool:
        """Such a run needs the GPU to itself."""
        return "speedup" in self.options or (
            not self.seed and self.row in ("resnet50", "half") and self.contestant not in BASELINES
        )


def cases() -> list[Case]:
    seeds = [int(seed) for seed in os.environ.get("TRANSFER_SEEDS", "0,1,2").split(",")]
    contestants = chosen("TRANSFER_CONTESTANTS", ("dense", "callback", *BASELINES))
    found: list[Case] = []
    for row in chosen("TRANSFER_ROWS", list(ROWS)):
        recipe, options, share, size = ROWS[row]
        for seed in seeds[:1] if row == "vit" else seeds:
            found.append(Case(recipe.model, "dense", seed, recipe, {}))
            found += [Case(row, name, seed, recipe, {"keep_macs": share, "size": size}) for name in BASELINES]
            for more in json.loads(os.environ.get("TRANSFER_OPTIONS", "[{}]")):
                found.append(Case(row, f"callback {more or ''}".strip(), seed, recipe, options | more))
    return [
        case for at, case in enumerate(found) if case.contestant.split()[0] in contestants and case not in found[:at]
    ]


def peer_network(case: Case, dense: nn.Module, image: Tensor) -> nn.Module:
    """Cut before training, to widths that run fast. From random weights, that is the narrow network from scratch."""
    share = case.options["keep_macs"]
    if case.recipe.model == VIT.model:  # with the embedding whole, the MACs fall in step with the ratio
        return peer_pruned(dense, image, 1 - share, round_to=8)
    model = peer_at_macs(dense, image, 1 / share, round_to=8)
    return model if case.recipe.is_pretrained else reinitialised(model)


BASELINES = {"peer": peer_network, "resized": lambda case, dense, _: Resized(dense, case.options["size"])}


def train(case: Case, data: Path) -> tuple[Row, Path]:
    """The run's figures, and the file that holds its model."""
    training, test = cifar.splits(data)
    image, dense = case.recipe.inputs(test[0][:1]), case.recipe.network(case.seed)
    dense_macs = count_macs(dense, image)
    model = BASELINES[case.contestant](case, dense, image) if case.contestant in BASELINES else dense
    options = ({"runtime": served_seconds} if "speedup" in case.options else {}) | case.options
    pruning = [PruningCallback(**options, verbose=False)] if case.contestant.startswith("callback") else []
    start = time.perf_counter()
    cifar.fit(model, cifar.Shuffled(case.recipe, training, case.seed), pruning)
    seconds = time.perf_counter() - start
    model = (pruning[0].pruner.shrink().model if pruning else model).to(cifar.DEVICE)
    row = {"macs_kept": count_macs(model, image) / dense_macs, "top1": cifar.accuracy(model, case.recipe, test)}
    row["cut"] = " ".join(describe_cut(pruning[0].pruner.summary())) if pruning else None
    with tempfile.NamedTemporaryFile(dir=data.parent, delete=False) as file:
        torch.save(model.cpu(), file)
    graph_clock.cache_clear()
    torch.cuda.empty_cache()  # a worker would otherwise hold on to its largest run's memory
    return {"seconds": seconds if case.is_timed else None} | row, Path(file.name)


def timed_batch(size: int) -> Tensor:
    batch = torch.randn(TIMED_PIXELS // size**2 // 64 * 64, 3, size, size, device=cifar.DEVICE)
    return batch.to(torch.bfloat16, memory_format=torch.channels_last)


def served_seconds(model: nn.Module, images: Tensor) -> float:
    """A `runtime` in the setting of `speed`. The callback would time float32, where the same cut gains otherwise."""
    return graph_clock(model, images.shape[-1])()


@lru_cache(maxsize=2)  # the dense model and one candidate take turns
def graph_clock(model: nn.Module, size: int) -> Clock:
    backend = Runtime("cuda_graph", dtype="bfloat16").backend(model)
    return backend.clock(backend.placed(model), (timed_batch(size),), {})


@torch.no_grad()
def speed(case: Case, path: Path) -> float:
    """Over the dense model's, as a CUDA graph in bfloat16."""
    batch = timed_batch(case.recipe.size)
    models = {"dense": case.recipe.network(0), "small": torch.load(path, weights_only=False)}
    times = device_times({name: partial(each.to(batch).eval(), batch) for name, each in models.items()}, repeats=5)
    return median(times["dense"]) / median(times["small"])


def runs(todo: Sequence[Case], data: Path) -> Iterator[tuple[Case, Row, Path | None]]:
    def outcome(case: Case, result: Any) -> tuple[Case, Row, Path | None]:
        try:
            row, path = result()
        except Exception as error:
            row, path = failure(error), None
        return case, {"row": case.row, "contestant": case.contestant, "seed": case.seed} | row, path

    # A ViT fills the GPU, so it gains nothing from company.
    together = [case for case in todo if not case.is_timed and case.recipe.model != VIT.model]
    with ProcessPoolExecutor(SIDE_BY_SIDE, get_context("spawn"), quiet) as pool:
        for case, future in [(case, pool.submit(train, case, data)) for case in together]:
            yield outcome(case, future.result)
    alone = [case for case in todo if case not in together]
    if first := next((case for case in alone if case.is_timed), None):  # libraries load, and kernels are built
        short = first.recipe._replace(samples=8 * first.recipe.batch, epochs=1)
        warm_up = Case(first.row, "callback", 0, short, {"keep_macs": 0.9, "criterion": "l1"})
        outcome(warm_up, partial(train, warm_up, data))
    for case in alone:
        yield outcome(case, partial(train, case, data))


def run() -> Iterator[Row]:
    if "CIFAR10" not in os.environ:
        yield {"skipped": "CIFAR10 names no folder"}
        return
    quiet()
    todo, by_case, first = cases(), defaultdict(list), {}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "images.pt")
        cifar.decode(Path(os.environ["CIFAR10"]), data, held_out=os.environ.get("TRANSFER_HELD_OUT") == "1")
        for case, row, path in runs(todo, data):
            yield row
            if path:
                by_case[case.row, case.contestant].append(row)
                first.setdefault((case.row, case.contestant), (case, path))
        for (name, contestant), rows in sorted(by_case.items()):
            scores = [row["top1"] for row in rows]
            try:
                timed = {"speed": None if contestant == "dense" else speed(*first[name, contestant])}
            except Exception as error:
                timed = failure(error)
            yield {
                "row": name,
                "contestant": contestant,
                "seeds": len(rows),
                "macs_kept": mean(row["macs_kept"] for row in rows),
                **timed,
                "mean_top1": mean(scores),
                "lowest": min(scores),
                "highest": max(scores),
            }
