"""A segmenter and a detector at 2× and 3× with no labels, each beside a resize alone.

`SEGMENTATION_ROWS` may pick rows, such as `unet-2,detr-2`. benchmarks/cuts.py lists the other variables.
"""

import copy
from collections.abc import Iterator
from functools import partial
from statistics import median

import torch
from torch import nn
from torch.utils.data import DataLoader

import prune_kit
from benchmarks.catalogue import Row, chosen, data_folder, wall_times
from benchmarks.cuts import Case, Options, rows_of
from benchmarks.resized import ResizedSegmenter
from benchmarks.subjects import Subject
from prune_kit.callbacks import PruningCallback
from prune_kit.reporting.text import describe_cut

NEEDS_GPU = True
TIMED = {"runtime": "cuda_graph", "dimensions": "all"}
TRAINED_HEIGHT = 224  # about twice as fast as the dense model


def with_its_cut(subject: Subject, calibration: DataLoader, options: Options) -> tuple[nn.Module, Row]:
    pruner = prune_kit.Pruner(copy.deepcopy(subject.model), subject.example, **options)
    pruner.step(1.0, calibration=calibration)
    return pruner.shrink(), reported(pruner)


def reported(pruner: prune_kit.Pruner) -> Row:
    summary = pruner.summary()
    cut = describe_cut(summary | {"drift": None, "speedup": None})
    return {"reported_speed": summary["speedup"], "channels_removed": summary["sparsity"], "cut": " ".join(cut)}


def timed_under_compile(subject: Subject, calibration: DataLoader, options: Options) -> tuple[nn.Module, Row]:
    """`compiled_speed` comes from a compile of its own, as a user would make after the cut."""
    small, row = with_its_cut(subject, calibration, options)
    torch.compiler.reset()
    models = {"dense": subject.model, "small": small}
    with torch.no_grad():
        calls = {name: torch.compile(model, fullgraph=True, dynamic=False) for name, model in models.items()}
        times = wall_times({name: partial(call, subject.example) for name, call in calls.items()})
    return small, row | {"compiled_speed": median(times["dense"]) / median(times["small"])}


def within_training(subject: Subject, _: DataLoader, options: Options) -> tuple[nn.Module, Row]:
    """The subject's usual training, with the callback. With a `height`, on smaller images and with no callback."""
    torch.manual_seed(0)
    model, row = subject.untrained(), {}
    if "height" in options:
        subject.fit(model := ResizedSegmenter(model, subject.simpler(options["height"]).size))
    else:
        served = prune_kit.Runtime(options["runtime"], dtype=subject.dtype, batch_size=subject.batch_size)
        subject.fit(model, [callback := PruningCallback(**{**options, "runtime": served}, verbose=False)])
        model, row = callback.pruner.shrink().model, reported(callback.pruner)
    return model.to(subject.device, subject.dtype, memory_format=subject.layout).eval(), row


TWICE = TIMED | {"speedup": 2.0}
EAGER, DETR_SIDES = TWICE | {"runtime": "eager"}, [448, 432, 416]
CASES = {
    "unet-2": (Case("unet", [TWICE], [256, 224]), with_its_cut),
    "unet-3": (Case("unet", [TIMED | {"speedup": 3.0}], [192, 160]), with_its_cut),
    "unet-callback": (Case("unet", [TWICE, {"height": TRAINED_HEIGHT}]), within_training),
    # This row is about the speed alone, which a recovery does not change.
    "unet-compile": (Case("unet", [TWICE | {"runtime": "compile", "recover": 0}], [224]), timed_under_compile),
    "detr-2": (Case("detr", [EAGER], DETR_SIDES, device="cpu", settings={"size": 640}), with_its_cut),
    # Its forward asks whether the pixel mask hides anything, which a CUDA graph can't. At a batch of 16, launching
    # its ops takes half of the time, so no resize would reach 2×.
    "detr-2-gpu": (Case("detr", [EAGER], DETR_SIDES, settings={"size": 640, "batch_size": 64}), with_its_cut),
}


def run() -> Iterator[Row]:
    if not data_folder():
        yield {"skipped": "BENCHMARK_DATA names no folder"}
        return
    for name in chosen("SEGMENTATION_ROWS", list(CASES)):
        yield from rows_of(name, *CASES[name])
