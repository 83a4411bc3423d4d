"""Text models at half their MACs: cuts that plain transformers opens, beside the free cut.

A portable row is scored on the model that plain transformers reads from the folder. `PORTABLE_ROWS` may pick rows.
benchmarks/cuts.py lists the other variables.
"""

import copy
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch import nn
from torch.utils.data import DataLoader

from benchmarks.catalogue import Row, chosen, data_folder
from benchmarks.cuts import Case, Options, rows_of, with_prune
from benchmarks.subjects import Subject
from prune_kit.compat.huggingface import pretrained_models

NEEDS_GPU = False
CUTS = [
    {"keep_macs": 0.5} | dimensions | portable
    for dimensions in ({"dimensions": "all"}, {})
    for portable in ({}, {"portable": True})
]
CASES = {"distilbert": Case("distilbert", CUTS, [3]), "minilm": Case("minilm", CUTS, [3])}


def through_a_folder(subject: Subject, calibration: DataLoader, options: Options) -> tuple[nn.Module, Row]:
    small, _ = with_prune(subject, calibration, options)
    if not options.get("portable"):
        return small, {"config": ""}
    name, inner = next(iter(pretrained_models(small).items()))
    with tempfile.TemporaryDirectory() as folder:
        inner.save_pretrained(folder)
        plain = copy.deepcopy(type(inner).from_pretrained(folder)).to(subject.device)  # no longer mapped from the file
        changes = json.loads(Path(folder, "prune_kit.json").read_text())["config_changes"]
    if name:
        small.set_submodule(name, plain)
    return small if name else plain, {"config": ", ".join(f"{field}={value}" for field, value in changes.items())}


def run() -> Iterator[Row]:
    if not data_folder():
        yield {"skipped": "BENCHMARK_DATA names no folder"}
        return
    for name in chosen("PORTABLE_ROWS", list(CASES)):
        yield from rows_of(name, CASES[name], through_a_folder)
