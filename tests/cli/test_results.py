"""No command loses a file, and what `fit` writes is the best model on target."""

import json
import signal
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import timer

import prune_kit
from prune_kit.storage.atomic import atomic_write
from prune_kit.storage.paths import locate
from prune_kit.tradeoff.candidates import Candidates
from tests.cli import project
from tests.cli.test_fit import OWN, QUIET, RUN, share_of_macs

MODULE = "tests.cli.project.Module --input_shape [1,4,6,6]"
DATA = "--data tests.cli.project.Data"
SEARCH = f"search {MODULE} {DATA} --round_to 1 --recover 0 --val_batches 0 --dimensions channels"
SEARCH += " --runtime tests.cli.test_verbs.seconds_by_macs"
OVERFITS = f"fit --model tests.cli.project.Overfits {DATA} {QUIET} --trainer.limit_train_batches 1"


def files(folder="."):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "names"),
    [
        (f"prune {MODULE} --keep_macs 0.5", ["pruned.pt"]),
        (f"export {MODULE}", ["model.onnx"]),
        (f"sensitivity {MODULE} {DATA} --fractions [0.5] --val_batches 1", ["sensitivity.png"]),
        (f"{SEARCH} --speedups [2]", ["search/pruned.pt", "search/search.json", "search/search.html"]),
        (f"fit {OWN} --trainer.logger false --trainer.max_epochs 1", ["pruned.pt", "config.yaml"]),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_an_earlier_result_at_a_default_path_is_set_aside(command, line, names):
    Path("search").mkdir()
    for name in names:
        Path(name).write_text(f"earlier {name}")
    Path(names[0].replace(".", "-v1.")).write_text("still earlier")
    command(line)
    after = files()
    assert after[names[0].replace(".", "-v1.")] == b"still earlier"
    for name in names:
        number = 1 if name == "config.yaml" else 2
        assert after[name.replace(".", f"-v{number}.")] == f"earlier {name}".encode() != after[name]


def test_report_keeps_an_earlier_page_and_a_failure_moves_nothing(command):
    Path("report.html").write_text("earlier")
    command("report missing.ckpt", fails=True)
    assert files() == {"report.html": b"earlier"}
    command(f"fit {OWN} --trainer.max_epochs 1")
    command(f"report {RUN}")
    assert Path("report-v1.html").read_text() == "earlier"


@pytest.mark.parametrize("folder", ["results", "memory://results"])
def test_an_onnx_file_is_set_aside_with_the_weights_that_it_names(command, folder):
    system, root = locate(folder)
    for text in ("earlier", "new"):
        with atomic_write(f"{folder}/model.onnx", keep_earlier=True) as temporary:
            temporary.write_text(text)
            if text == "earlier":
                Path(f"{temporary}.data").write_text("weights")
    found = {name.removeprefix(root): system.cat(name) for name in system.find(root)}
    system.rm(root, recursive=True)
    assert found == {"/model.onnx": b"new", "/model-v1/model.onnx": b"earlier", "/model-v1/model.onnx.data": b"weights"}


@pytest.mark.parametrize("spelling", ["--weights pruned.pt", "--weights=./pruned.pt", "--weights link.pt"])
def test_a_default_path_is_never_an_input(command, spelling):
    prune_kit.save(project.Module(), "pruned.pt")
    Path("link.pt").symlink_to("pruned.pt")
    before = files()
    assert "Wrote pruned-new.pt" in command(f"prune {MODULE} {spelling} --keep_macs 0.5")
    assert before.items() < files().items()
    assert share_of_macs("pruned-new.pt") <= 0.5


def test_fit_keeps_its_config_and_the_file_that_the_config_names(command):
    prune_kit.save(project.Module(), "pruned.pt")
    Path("config.yaml").write_text("ckpt_path: pruned.pt\npruning: {keep_macs: 0.5}\ntrainer: {logger: false}\n")
    before = files()
    command(f"fit {OWN} --config config.yaml --trainer.max_epochs 1")
    assert before.items() < files().items()
    assert share_of_macs("pruned-new.pt") <= 0.5
    assert yaml.safe_load(Path("config-new.yaml").read_text())["trainer"]["max_epochs"] == 1


def test_a_file_that_the_user_names_is_replaced(command):
    prune_kit.save(project.Module(), "pruned.pt")
    command(f"prune {MODULE} --weights pruned.pt --keep_macs 0.5 --output pruned.pt")
    assert list(files()) == ["pruned.pt"]
    assert share_of_macs("pruned.pt") <= 0.5


@pytest.mark.parametrize("finished", [0, 1])
def test_an_interrupted_search_fails_and_leaves_the_earlier_result(command, monkeypatch, finished):
    Path("search").mkdir()
    Path("search/pruned.pt").write_text("earlier")
    calls, pruned = count(), Candidates.pruned

    def interrupted(*args):
        if next(calls) == finished:
            raise KeyboardInterrupt
        return pruned(*args)

    monkeypatch.setattr(Candidates, "pruned", interrupted)
    with pytest.raises(SystemExit, match="130"), pytest.warns(UserWarning, match="interrupted"):
        command(f"{SEARCH} --speedups [1.5,2]")
    after = files("search")
    assert after.pop("pruned.pt") == b"earlier"
    assert len(after) == 3 * finished
    if finished:
        assert len(json.loads(after["interrupted/search.json"])["points"]) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_fit_fails_and_writes_no_model(command, number):
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            command(f"fit --model tests.cli.project.Interrupted --model.signal {int(number)} {DATA} {QUIET}")
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
    assert not list(Path().rglob("pruned.pt"))


def same_model(first, second):
    states = (prune_kit.load(project.Overfits(), path).state_dict() for path in (first, second))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("monitor", "shrink"), [("ModelCheckpoint", False), ("ModelCheckpoint", True), ("EarlyStopping", False)]
)
def test_fit_writes_the_best_epoch_on_target(command, monitor, shrink):
    watching = f"--trainer.callbacks+ {monitor} --trainer.callbacks.monitor val_loss"
    printed = command(f"{OVERFITS} {watching} --pruning.end_epoch 2 --pruning.shrink_at_target {shrink}")
    same_model(RUN / "pruned.pt", next(RUN.rglob("*epoch=3*.ckpt")))
    assert share_of_macs(RUN / "pruned.pt") <= 0.5
    assert "val_loss 0.0000" in printed


@pytest.mark.parametrize("epochs", [6, 7])
def test_the_best_epoch_may_lie_before_a_resume(command, epochs):
    watching = "--trainer.callbacks+ ModelCheckpoint --trainer.callbacks.monitor val_loss"
    command(f"{OVERFITS} {watching} --trainer.callbacks.save_top_k -1 --pruning.end_epoch 2")
    command(f"fit --config {RUN}/config.yaml --ckpt_path {next(RUN.rglob('epoch=5*'))} --trainer.max_epochs {epochs}")
    same_model("lightning_logs/version_1/pruned.pt", next(RUN.rglob("epoch=3*")))


def test_a_run_that_ends_short_writes_no_model_and_says_so(command):
    with pytest.warns(UserWarning, match="ended short"):
        printed = command(f"fit {OWN} --trainer.max_time 00:00:00:00 --trainer.min_epochs 1 --pruning.end_epoch 9")
    assert "No pruned.pt was written" in printed
    assert not list(Path().rglob("pruned.pt"))


@pytest.mark.parametrize(
    ("limits", "epochs"), [("min_epochs 8", 8), ("min_epochs 2", 6), ("min_steps 9", 9), ("min_steps 2", 6)]
)
def test_the_default_length_gives_way_to_a_minimum_also_in_the_saved_config(command, limits, epochs):
    command(f"fit {OWN} --trainer.limit_train_batches 1 --trainer.limit_val_batches 0 --trainer.{limits}")
    command(f"fit --config {RUN}/config.yaml")
    assert [torch.load(path)["global_step"] for path in Path().rglob("*.ckpt")] == [epochs] * 2
    assert share_of_macs(RUN / "pruned.pt") <= 0.5


def test_the_default_length_gives_way_to_max_time(command, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timer, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(project.Module, "on_train_batch_start", lambda *_: now.__setitem__(0, now[0] + 1))
    command(f"fit {OWN} --trainer.limit_train_batches 1 --trainer.max_time 00:00:00:10")
    assert torch.load(next(RUN.rglob("*.ckpt")))["global_step"] == 10
    assert share_of_macs(RUN / "pruned.pt") <= 0.5


@pytest.mark.parametrize("preset", [False, True])
def test_max_sparsity_takes_a_type_in_a_config(command, preset):
    options = {"keep_macs": 0.1, "max_sparsity": {"torch.nn.Conv2d": 0.25}}
    callback = {"class_path": "prune_kit.callbacks.PruningCallback", "init_args": options}
    Path("run.yaml").write_text(yaml.dump({"trainer": {"callbacks": [callback]}} if preset else {"pruning": options}))
    assert "furthest reachable" in command(f"fit {OWN} --config run.yaml", fails=True)


@pytest.mark.parametrize(
    "options", ["--ckpt_path pruned.pt", "--pruning.dimensions resolution", "--pruning.module net"]
)
def test_the_best_epoch_is_written_however_the_model_was_cut(command, options):
    command(f"prune {MODULE} --keep_macs 0.7")
    watching = "--trainer.callbacks+ ModelCheckpoint --trainer.callbacks.monitor val_loss"
    data = "--data tests.cli.project.LargeImages" * ("resolution" in options)
    command(f"{OVERFITS} {data} {watching} --pruning.keep_macs 0.5 --pruning.start_epoch 1 {options}")
    same_model(RUN / "pruned.pt", next(RUN.rglob("epoch=3*")))
