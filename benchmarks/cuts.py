"""Cut subjects through the public API, each in a process of its own, beside the dense model and the simplest other way.

`BENCHMARK_DATA` names the data folder of `benchmarks.subjects`. The other variables are optional:

    BENCHMARK_SPLIT=validation             score on held-out data, to choose options
    BENCHMARK_OPTIONS='{"effort": "quick"}'   further options for every cut
    BENCHMARK_JOBS=4                       how many cuts of one row run side by side, which spoils their times
"""

import copy
import json
import os
import resource
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import prune_kit
from benchmarks import subjects
from benchmarks.catalogue import Row, data_folder, device_times, failure, wall_times
from benchmarks.subjects import Subject

CPU_THREADS = 2
Options = Mapping[str, Any]
# Makes the smaller model, and gives any figures that prune_kit reports on it.
Cutter = Callable[[Subject, DataLoader, Options], tuple[nn.Module, Row]]


@dataclass(frozen=True)
class Case:
    """One named row: a subject, the options of each cut, and the amounts for `Subject.simpler`."""

    subject: str
    cuts: Sequence[Options]
    simpler: Sequence[Any] = ()
    samples: int | None = None  # to calibrate on, if not all
    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")
    settings: Options = field(default_factory=dict)  # for the subject, such as its batch size

    @property
    def is_graphed(self) -> bool:
        """Such a case is cut, timed and scored as it would be served: in bfloat16, and timed as a CUDA graph."""
        return any(options.get("runtime") in ("cuda_graph", "compile") for options in self.cuts)

    def load(self) -> Subject:
        if self.device == "cpu":
            torch.set_num_threads(min(CPU_THREADS, torch.get_num_threads()))
        torch.manual_seed(0)
        dtype = torch.bfloat16 if self.is_graphed else torch.float32
        held_out = split() == "validation"
        return subjects.load(self.subject, data_folder(), self.device, dtype=dtype, held_out=held_out, **self.settings)


def split() -> str:
    return os.environ.get("BENCHMARK_SPLIT", "test")


def with_prune(subject: Subject, calibration: DataLoader, options: Options) -> tuple[nn.Module, Row]:
    return prune_kit.prune(subject.model, subject.example, calibration, **{"verbose": False, **options}), {}


def with_pruner(subject: Subject, calibration: DataLoader, options: Options) -> tuple[nn.Module, Row]:
    """A `Pruner` also tells the task that it inferred, and what the cut cost in that task's metric."""
    pruner = prune_kit.Pruner(copy.deepcopy(subject.model), subject.example, **options)
    pruner.step(1.0, calibration=calibration)
    outputs = pruner.summary()["drift"]["outputs"]
    tasks = sorted({output["task"] for output in outputs})
    return pruner.shrink(), {
        "task": ", ".join(tasks),
        "task_is_right": tasks == [subject.task],
        "reported_metric": outputs[0]["metric"],
        "reported": outputs[0]["value"],
        "reported_samples": outputs[0]["samples"],
    }


@torch.no_grad()
def flops(subject: Subject, model: nn.Module) -> int:
    """Attention runs as plain matrix products here, since the counter misses the CPU's fused kernel."""
    example = subject.example[:1] if isinstance(subject.example, Tensor) else subject.example
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        subject.run(model, example)
    return counter.get_total_flops()


@torch.no_grad()
def speed(case: Case, subject: Subject, model: nn.Module) -> float:
    """Over the dense model's, on the subject's example."""
    models = {"dense": subject.model, "other": model}
    calls = {name: partial(subject.run, each, subject.example) for name, each in models.items()}
    times = device_times(calls, repeats=7) if case.is_graphed else wall_times(calls, rounds=3, calls=2)
    return median(times["dense"]) / median(times["other"])


def figures(case: Case, subject: Subject, model: nn.Module) -> Row:
    if model is subject.model:
        return {"macs_kept": 1.0, "speed": 1.0} | subject.scores(model, split())
    macs_kept = flops(subject, model) / flops(subject, subject.model)
    return {"macs_kept": macs_kept, "speed": speed(case, subject, model)} | subject.scores(model, split())


def baselines(case: Case) -> list[Row]:
    subject = case.load()
    rows = [{"contestant": "dense"} | figures(case, subject, subject.model)]
    for amount in case.simpler:
        name = subject.simpler_name.format(amount)
        rows.append({"contestant": name} | figures(case, subject, subject.simpler(amount)))
    return rows


def cut(case: Case, options: Options, cutter: Cutter) -> Row:
    """The time leaves out reading the model and the data. The memory is the whole process's, until the cut is done."""
    subject = case.load()
    calibration, _ = subject.calibration(case.samples), (subject.model, subject.example)
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        model, reported = cutter(subject, calibration, options)
    torch.get_device_module(subject.device).synchronize()
    cost = {
        "seconds": time.perf_counter() - start,
        "peak_host_GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,  # Linux counts KiB
        "peak_gpu_GiB": torch.cuda.max_memory_allocated() / 2**30 if case.device == "cuda" else None,
    }
    said = " ".join(" ".join(str(warning.message).split()) for warning in caught)
    return figures(case, subject, model) | cost | reported | {"warnings": said}


def describe(options: Options) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def rows_of(name: str, case: Case, cutter: Cutter) -> Iterator[Row]:
    """A fresh process for each cut keeps one cut's peak memory and warm caches from the next."""
    if case.device == "cuda" and not torch.cuda.is_available():
        yield {"row": name, "skipped": "needs an NVIDIA GPU"}
        return
    cuts = [{**options, **json.loads(os.environ.get("BENCHMARK_OPTIONS", "{}"))} for options in case.cuts]
    jobs = int(os.environ.get("BENCHMARK_JOBS", "1"))
    with ProcessPoolExecutor(jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        try:  # before the cuts, since this also trains a subject that has no weights yet
            yield from ({"row": name} | row for row in pool.submit(baselines, case).result())
        except Exception as error:
            yield {"row": name, "contestant": "dense"} | failure(error)
            return
        for options, future in [(options, pool.submit(cut, case, options, cutter)) for options in cuts]:
            try:
                row = future.result()
            except Exception as error:
                row = failure(error)
            yield {"row": name, "contestant": describe(options)} | row
