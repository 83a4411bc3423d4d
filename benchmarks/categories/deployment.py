"""The file that `search` ships, beside ONNX Runtime's own int8 of the dense model, on one CPU thread, with no labels.

`DEPLOYMENT_ROWS` may pick rows, such as `minilm`. `BENCHMARK_DATA`, `BENCHMARK_SPLIT` and `BENCHMARK_OPTIONS` are as in
benchmarks/cuts.py, and the last may set `max_drop`. The cut runs on a GPU if there is one. Its files are then timed and
scored in a new process.
"""

import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor

import prune_kit
from benchmarks import subjects
from benchmarks.catalogue import Row, chosen, data_folder, failure
from benchmarks.cuts import Options, describe, split
from benchmarks.subjects import Subject
from prune_kit.calibration.batches import Batches
from prune_kit.calibration.budget import REPORT
from prune_kit.exporting.fidelity import drift_of
from prune_kit.exporting.outputs import Outputs
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example

NEEDS_GPU = False
ROUNDS, RANGE_SAMPLES = 40, 64
DENSE, INT8, SHIPPED = "dense", "ONNX Runtime's int8", "search"


@dataclass(frozen=True)
class Case:
    """`speedups` among the options are over our own int8. ONNX Runtime advises `static` for convs."""

    subject: str
    options: Options
    batch_size: int
    static: bool = False

    def load(self) -> Subject:
        torch.manual_seed(0)
        device, held_out = "cuda" if torch.cuda.is_available() else "cpu", split() == "validation"
        return subjects.load(self.subject, data_folder(), device, batch_size=self.batch_size, held_out=held_out)


CASES = {
    "distilbert": Case("distilbert", {"speedups": [1.6], "effort": "quick"}, 16),
    "minilm": Case("minilm", {"speedups": [1.9]}, 16),
    "unet": Case(
        "unet", {"speedups": [2], "dimensions": ["resolution", "upsampling"], "recover": 1800}, 1, static=True
    ),
}


class Served:
    """A file, called as its model is."""

    def __init__(self, path: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def feed(self, *args: Tensor, **kwargs: Tensor) -> dict[str, np.ndarray]:
        named = dict(zip((slot.name for slot in self.session.get_inputs()), args)) | kwargs
        return {name: tensor.cpu().contiguous().numpy() for name, tensor in named.items()}

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Any:
        device, names = next(iter((*args, *kwargs.values()))).device, [slot.name for slot in self.session.get_outputs()]
        outputs = [torch.from_numpy(one).to(device) for one in self.session.run(None, self.feed(*args, **kwargs))]
        return outputs[0] if names == ["output"] else dict(zip(names, outputs))


def cpu() -> Row:
    """As Linux describes it."""
    text = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", text)
    return {"cpu": name and name[1], "vnni": "vnni" in text, "onnxruntime": onnxruntime.__version__}


def write_baselines(case: Case, subject: Subject, folder: Path) -> None:
    source, target = folder / f"{DENSE}.onnx", folder / f"{INT8}.onnx"
    prune_kit.export(scratch_copy(subject.model).cpu(), subject.example, source)
    model = onnx.load(source)
    del model.graph.value_info[:]  # the quantiser changes the shapes of some weights
    if not case.static:
        quantization.quantize_dynamic(model, target)
        return
    dense = Served(source, 1)
    feeds = (subject.run(dense.feed, batch) for batch in subject.calibration(RANGE_SAMPLES, batch_size=1))
    reader = SimpleNamespace(get_next=partial(next, feeds, None))
    quantization.quantize_static(model, target, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8)


def ship(case: Case, options: Options, folder: Path) -> Row:
    """Writes all three files, and gives what the search reports."""
    subject = case.load()
    write_baselines(case, subject, folder)
    runtime, start = prune_kit.Runtime("onnxruntime", int8=True, threads=1), time.perf_counter()
    found = prune_kit.search(subject.model, subject.example, subject.calibration(), runtime=runtime, **options)
    exported = found.export(folder / f"{SHIPPED}.onnx")
    seconds = time.perf_counter() - start
    print(found, file=sys.stderr)
    return {
        "options": describe(options),
        "device": subject.device.type,
        "seconds": seconds,
        "cut": found.best.cut or found.best.kind,
        "quantisation": exported.quantisation,
        "reported_speed": found.best.speedup,
        "reported_metric": found.metric_name,
        "reported": found.best.metric,
    }


def seconds_in_turns(subject: Subject, paths: dict[str, Path]) -> dict[str, np.ndarray]:
    files = {name: Served(path, 1) for name, path in paths.items()}
    feed, seconds = subject.run(files[DENSE].feed, subject.example), {name: [] for name in files}
    for _ in range(ROUNDS + 1):
        for name, file in files.items():
            start = time.perf_counter()
            file.session.run(None, feed)
            seconds[name].append(time.perf_counter() - start)
    return {name: np.array(own[1:]) for name, own in seconds.items()}  # the first round warms up


@torch.no_grad()
def label_free(subject: Subject, options: Options, file: Served) -> float:
    """The search's metric, on the samples that it held out and in its batches of 8."""
    example, dense = Example.for_model(subject.model, subject.example), scratch_copy(subject.model)
    batches = Batches(subject.calibration(), example, dense, options.get("task"), options.get("effort", "normal"))
    calls = batches.some(batches.judging, batches.budget.samples(REPORT), 8)

    def run(call: Example) -> list[Tensor]:
        return list(map(torch.from_numpy, file.session.run(None, file.feed(*call.args, **call.kwargs))))

    return drift_of(run, dense, calls, Outputs(example.run(dense)), batches.objective, held_out=True).worst.value


def serve(case: Case, options: Options, folder: Path) -> tuple[dict[str, Row], float]:
    """Each file's figures, and the shipped one's label-free metric."""
    subject, paths = case.load(), {name: folder / f"{name}.onnx" for name in (DENSE, INT8, SHIPPED)}
    seconds, rows = seconds_in_turns(subject, paths), {}
    for name, path in paths.items():
        file = Served(path, torch.get_num_threads())
        rows[name] = {
            "ms": 1e3 * median(seconds[name]),
            "speed": median(seconds[DENSE] / seconds[name]),
            "speed_over_int8": median(seconds[INT8] / seconds[name]),
            "MB": path.stat().st_size / 1e6,
        } | subject.scores(file, split())
    return rows, label_free(subject, options, file)


def run() -> Iterator[Row]:
    if not data_folder():
        yield {"skipped": "BENCHMARK_DATA names no folder"}
        return
    yield cpu()
    for name in chosen("DEPLOYMENT_ROWS", list(CASES)):
        options = {**CASES[name].options, **json.loads(os.environ.get("BENCHMARK_OPTIONS", "{}"))}
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            try:
                reported = pool.submit(ship, CASES[name], options, Path(folder)).result()
                yield {"row": name} | reported
                rows, again = pool.submit(serve, CASES[name], options, Path(folder)).result()
            except Exception as error:
                yield {"row": name} | failure(error)
                continue
        yield from ({"row": name, "contestant": contestant} | row for contestant, row in rows.items())
        ratio = rows[SHIPPED]["speed"] / reported["reported_speed"]
        yield {"row": name, "speed_over_reported": ratio, "reported": reported["reported"], "in_a_new_process": again}
