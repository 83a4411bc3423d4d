"""What each release wrote still opens, and gives the outputs that it gave then."""

import os
from pathlib import Path

import pytest
import torch

import prune_kit
from prune_kit.callbacks import PruningCallback
from prune_kit.cli import main
from prune_kit.recipes import ImageClassifier
from tests.formats.models import CUTS, PRUNERS, RUNS, Task, fit, images, write_photos
from tests.formats.write import record


def files(*patterns):
    paths = sorted(path for pattern in patterns for path in Path(__file__).parent.glob(f"[0-9]*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.name}")


def check(model, path):
    found, expected = record(model), torch.load(path.with_name("expected.pt"))[path.stem]
    assert found["params"] == expected["params"]
    torch.testing.assert_close(found["outputs"], expected["outputs"], rtol=1e-4, atol=1e-5)


@files(*(f"{name}.{suffix}" for name in CUTS for suffix in ("pt", "safetensors", "state_dict")))
def test_a_saved_model_loads(path):
    check(prune_kit.load(CUTS[path.stem][0](), path), path)


@files("*.pickle")
def test_a_pickled_model_opens_and_can_be_saved_anew(path, tmp_path):
    check(model := torch.load(path, weights_only=False), path)
    prune_kit.save(model, tmp_path / "saved.pt")
    torch.save(model.state_dict(), tmp_path / "bare.pt")
    for name in ("saved.pt", "bare.pt"):
        check(prune_kit.load(CUTS[path.stem][0](), tmp_path / name), path)


@files("pruner-*.pt")
def test_a_pruner_goes_on_from_its_state(path):
    build, options = PRUNERS[path.stem.split("-")[1]]
    state, weights = torch.load(path)
    pruner = prune_kit.Pruner(model := build().eval(), images(2), **options)
    pruner.load_state_dict(state)
    model.load_state_dict(weights)
    assert pruner.progress == state["progress"]
    check(pruner.shrink(), path)
    pruner.step(1.0, calibration=[images(32)])
    summary = pruner.summary()
    assert summary["macs"]["kept"] <= options.get("keep_macs", 1) * summary["macs"]["dense"]
    assert summary["sparsity"] >= options.get("sparsity", 0)


@files("run-*.ckpt")
def test_a_checkpoint_loads_and_resumes(path):
    build, options = RUNS[path.stem.split("-")[1]]
    check(prune_kit.load(Task(build), path), path)
    fit(Task(build), pruning := PruningCallback(**options, verbose=False), ckpt_path=path)
    macs = pruning.pruner.summary()["macs"]
    assert pruning.history[-1]["epoch"] == 3 and macs["kept"] <= options["keep_macs"] * macs["dense"]
    if path.stem.endswith("after"):  # the cut that was saved is kept
        assert record(pruning.pruner.shrink())["params"] == record(prune_kit.load(Task(build), path))["params"]


@files("run-mixed-after.ckpt")
def test_a_checkpoint_gives_a_report(path, tmp_path):
    prune_kit.report(path, tmp_path / "page.html")
    assert "blocks.0.body.0" in (tmp_path / "page.html").read_text("utf-8")


@files("command.pt")
def test_the_commands_file_still_names_its_model_and_data(path, tmp_path, monkeypatch, capsys):
    check(prune_kit.load(ImageClassifier(num_classes=2, small_stem=True), path), path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr("sys.argv", ["prune-kit"])
    write_photos(Path("photos"))
    assert main(["validate", "--ckpt_path", str(path), "--trainer.accelerator", "cpu"]) == 0
    assert "val_acc" in capsys.readouterr().out
