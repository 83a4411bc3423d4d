import os
from pathlib import Path

import pytest
import torch

from prune_kit import report
from prune_kit.cli import main
from tests.reporting.test_report import ODD_NAME, Page, pruned


def write_run(path, share, scores, progress=1.0):
    summary = pruned()[1].summary() | {"progress": progress}
    summary |= {cost: {"dense": 2000, "kept": 2000 * share} for cost in ("macs", "params")}
    history = [{"epoch": epoch, "metrics": {"val_acc": score}} for epoch, score in enumerate(scores)]
    state = {"format_version": 1, "module": "", "summary": summary, "history": history}
    Path(path).parent.mkdir(exist_ok=True)
    torch.save({"state_dict": {}, "callbacks": {"PruningCallback": state}}, path)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cells(label, count):
    text = Page(Path("report.html")).text
    return text[text.index(label) + 1 :][:count]


def test_runs_stand_side_by_side_and_change_against_the_dense_one():
    write_run("dense/old.ckpt", 1, [0.1])
    os.utime("dense/old.ckpt", (0, 0))
    write_run("dense/new.ckpt", 1, [0.5, 0.9])
    write_run("half.ckpt", 0.5, [0.5, 0.875])
    write_run("longer.ckpt", 0.25, [0.5, 0.8, 0.95])
    assert main(["report", "half.ckpt", "dense", "longer.ckpt"]) == 0
    assert cells("MACs", 3) == ["1.00 k (50%)", "2.00 k (100%)", "500 (25%)"]
    assert cells("val_acc", 3) == ["0.8750 (-0.0250)", "0.9000", "0.9500"]


def test_a_run_that_has_not_begun_to_cut_is_no_control():
    write_run("early.ckpt", 1, [0.5], progress=0.0)
    write_run("half.ckpt", 0.5, [0.9])
    report({ODD_NAME: "early.ckpt", "half": "half.ckpt", "live": pruned()[1]}, "report.html")
    assert cells("val_acc", 3) == ["0.5000", "0.9000", "-"]
    page = Page(Path("report.html"))
    assert ODD_NAME in page.text and "b" not in page.tags and "keep_macs=1" in "".join(page.text)


def test_zeros_are_not_shown_as_a_gain_in_speed():
    report({"thin": pruned()[1], "sparse": pruned(granularity="kernel")[1]}, "report.html")
    assert "In sparse, the layers keep their shapes" in "".join(Page(Path("report.html")).text)
