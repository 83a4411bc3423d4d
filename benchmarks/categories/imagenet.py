"""Pretrained ImageNet models with no labels, beside smaller images and Torch-Pruning.

`CALIBRATION_PHOTOS` names a folder of photos, and `LABELLED_PHOTOS` one with a photo for each class, in the classes'
order. `IMAGENET_ROWS` may pick rows, such as `resnet50-1.5,vit_b-peers`.
"""

import copy
import os
import time
import warnings
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn

import prune_kit
from benchmarks.catalogue import Row, chosen, data_folder, device_times, failure
from benchmarks.peer import peer_pruned
from benchmarks.pretrained import normalised, pretrained
from benchmarks.resized import Resized
from benchmarks.subjects.images import CENTRE_CROP, photos_in, read_images
from prune_kit.graph.tracer import count_macs
from prune_kit.pruner import pruned_copy
from prune_kit.reporting.text import describe_cut

NEEDS_GPU = True
BATCH = 256
TIMED, BUT_RESOLUTION = {"runtime": "cuda_graph", "dimensions": "all"}, {"dimensions": ["channels", "heads", "blocks"]}
CUTS = {
    "resnet50-1.5": TIMED | {"speedup": 1.5},
    "resnet50-2": TIMED | {"speedup": 2.0},
    "vit_b-1.5": TIMED | {"speedup": 1.5},
    "vit_b-2": TIMED | {"speedup": 2.0},
    "resnet50-1.4": TIMED | BUT_RESOLUTION | {"speedup": 1.4},
    "vit_b-1.3": TIMED | BUT_RESOLUTION | {"speedup": 1.3},
    "resnet50-channels": {"keep_macs": 0.5},
    "resnet50-2:4": {"granularity": "2:4"},
    "resnet50-unrecovered": {"keep_macs": 0.5, "recover": 0},
}
ROWS = [*CUTS, "resnet50-peers", "vit_b-peers", "resnet50-search", "vit_b-search"]
SIZES = {"resnet50": (192, 176, 160, 144, 128), "vit_b": (192, 176, 160, 144)}
PEER_RATIOS = (0.25, 0.5)


@cache
def photos(variable: str) -> Tensor:
    """Bytes, on the CPU, so that they count in no row's memory."""
    return read_images(photos_in(Path(os.environ[variable])), CENTRE_CROP)


class Problem:
    """The model in bfloat16 and channels_last, as it is timed and scored."""

    def __init__(self, name: str) -> None:
        self.name, self.model = name, pretrained(name, data_folder())
        self.model.to("cuda", torch.bfloat16, memory_format=torch.channels_last)
        self.calibration = normalised(photos("CALIBRATION_PHOTOS"), name).split(64)
        self.batch = self.inputs(photos("CALIBRATION_PHOTOS")[:BATCH])

    def inputs(self, images: Tensor) -> Tensor:
        return normalised(images.cuda(), self.name).to(torch.bfloat16, memory_format=torch.channels_last)

    @torch.no_grad()
    def top1(self, model: nn.Module) -> float:
        guesses = torch.cat([model(self.inputs(part)).argmax(1) for part in photos("LABELLED_PHOTOS").split(BATCH)])
        return float((guesses.cpu() == torch.arange(len(guesses))).float().mean())

    @torch.no_grad()
    def row(self, contestant: str, model: nn.Module, **more: object) -> Row:
        calls = {"dense": partial(self.model, self.batch), "other": partial(model, self.batch)}
        dense, other = map(median, device_times(calls, repeats=7).values())
        macs = count_macs(model, self.batch[:1]) / count_macs(self.model, self.batch[:1])
        figures = {"macs_kept": macs, "speed": dense / other, "top1": 100 * self.top1(model)}
        return {"model": self.name, "contestant": contestant} | figures | more

    def ours(self, row: str) -> Iterator[Row]:
        options = CUTS[row]
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        engine = pruned_copy(self.model, self.batch[: None if "speedup" in options else 1], self.calibration, **options)
        torch.cuda.synchronize()
        cost = {"seconds": time.perf_counter() - start, "peak_GB": torch.cuda.max_memory_allocated() / 1e9}
        yield self.row(row, engine.model, **cost, cut=" ".join(describe_cut(engine.summary())))

    def peers(self) -> Iterator[Row]:
        yield self.row("dense", self.model)
        for size in SIZES[self.name]:
            yield self.row(f"resized to {size}", Resized(self.model, size))
        for ratio in PEER_RATIOS:
            model = peer_pruned(copy.deepcopy(self.model).float(), self.batch[:1].float(), ratio, round_to=8)
            torch.optim.swa_utils.update_bn(self.calibration, model, "cuda")
            yield self.row(f"Torch-Pruning, ratio {ratio}", model.bfloat16().eval())

    def search(self) -> Iterator[Row]:
        """A point is what `prune` gives for that speed."""
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        found = prune_kit.search(
            self.model, self.batch, self.calibration, evaluate=self.top1, max_drop=0.03, runtime="cuda_graph"
        )
        cost = {"seconds": time.perf_counter() - start, "peak_GB": torch.cuda.max_memory_allocated() / 1e9}
        for point in found.points[1:]:
            yield self.row(point.kind, point.model, cut=point.cut)
        yield self.row("search", found.model, **cost, evaluations=len(found.points), cut=found.best.cut)


def run() -> Iterator[Row]:
    if missing := {"CALIBRATION_PHOTOS", "LABELLED_PHOTOS"} - os.environ.keys():
        yield {"skipped": f"{min(missing)} names no folder"}
        return
    warnings.simplefilter("ignore")
    problem = None
    for row in chosen("IMAGENET_ROWS", sorted(ROWS)):
        name, _, kind = row.partition("-")
        problem = problem if problem and problem.name == name else Problem(name)
        try:
            yield from problem.ours(row) if row in CUTS else getattr(problem, kind)()
        except Exception as error:
            yield {"model": name, "contestant": row} | failure(error)
