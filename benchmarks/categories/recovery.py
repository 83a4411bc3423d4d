"""What recovery wins back with no labels at each effort, and the time and memory that a whole cut takes.

`RECOVERY_ROWS` may pick rows, such as `caltech-2,minilm`. benchmarks/cuts.py lists the other variables.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks import subjects
from benchmarks.catalogue import Row, chosen, data_folder, failure
from benchmarks.cuts import CPU_THREADS, Case, rows_of, with_prune

NEEDS_GPU = False
TIMED = {"runtime": "cuda_graph", "dimensions": "all"}
CALTECH_2 = TIMED | {"speedup": 2.0, "dimensions": ["channels", "heads", "blocks"]}
CALTECH_5, IMAGENET_2 = TIMED | {"speedup": 5.0}, TIMED | {"speedup": 2.0}
HALF, THREE_QUARTERS = {"keep_macs": 0.5, "dimensions": "all"}, {"keep_macs": 0.75}
QUICK, THOROUGH = {"effort": "quick"}, {"effort": "thorough"}
CASES = {
    "caltech-2": Case("caltech", [CALTECH_2], [160, 144], device="cuda"),
    "caltech-5": Case("caltech", [CALTECH_5], [112, 80], device="cuda"),
    "distilgpt2": Case("distilgpt2", [THREE_QUARTERS], [3], device="cuda"),
    "resnet50": Case("resnet50", [IMAGENET_2 | QUICK, IMAGENET_2], [160, 144], device="cuda"),
    "minilm": Case("minilm", [HALF], [3], device="cpu"),
    "distilgpt2-memory": Case("distilgpt2", [THREE_QUARTERS | {"dimensions": "all"}], [3], samples=32, device="cpu"),
    "detr-memory": Case("detr", [{"keep_macs": 0.8, "dimensions": "all"}], [288], device="cpu"),
    # Each of these is to be read beside the row of that name above.
    "caltech-2-thorough": Case("caltech", [CALTECH_2 | THOROUGH], device="cuda"),
    "caltech-5-thorough": Case("caltech", [CALTECH_5 | THOROUGH], device="cuda"),
    "distilgpt2-thorough": Case("distilgpt2", [THREE_QUARTERS | THOROUGH], device="cuda"),
    "minilm-thorough": Case("minilm", [HALF | THOROUGH], device="cpu"),
}


def readme_search() -> Row:
    """The README's command at the effort "quick", from its start to its end. It prints its own table."""
    photos = subjects.load("resnet50", data_folder()).path("ajschumacher/imagen", "imagen").resolve()
    command = [sys.executable, "-c", "from prune_kit.cli import main; main()", "search", "timm/resnet18.a1_in1k"]
    options = ["--data", str(photos), "--max_drop", "0.25", "--effort", "quick", "--device", "cpu"]
    environment = os.environ | {"OMP_NUM_THREADS": str(CPU_THREADS)}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        try:
            subprocess.run([*command, *options], cwd=folder, env=environment, check=True)
        except subprocess.CalledProcessError as error:
            return failure(error)
        return {"seconds": time.perf_counter() - start}


def run() -> Iterator[Row]:
    if not data_folder():
        yield {"skipped": "BENCHMARK_DATA names no folder"}
        return
    for name in chosen("RECOVERY_ROWS", [*CASES, "search"]):
        yield from rows_of(name, CASES[name], with_prune) if name in CASES else [{"row": name} | readme_search()]
