"""Configs as people type and save them."""

from pathlib import Path

import pytest
import yaml

CLEAN = """\
# Größe: a comment that is not ASCII
model:
  lr: 0.001
data:
  batch_size: 10
trainer:
  max_epochs: 3
pruning:
  granularity: "2:4"
  sparsity: 0.5
"""


@pytest.fixture
def settings(command):
    def parse(content, capsys):
        Path("run.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        with pytest.raises(SystemExit, match="0"):
            command("fit --config run.yaml --print_config")
        return yaml.safe_load(capsys.readouterr().out)

    return parse


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "\ufeff" + CLEAN.partition("\n")[2].replace("\n", "\r\n"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", '"1e-3"').replace("10", "'10'").replace("0.5", '"0.5"').replace(": 3", ': "3"'),
        CLEAN.replace('"2:4"', "2:4"),
        CLEAN.replace("10", "010"),
    ],
    ids=["clean", "crlf", "bom", "bom and crlf", "1e-3", "quoted numbers", "bare 2:4", "leading zero"],
)
def test_a_config_means_the_same_however_it_is_typed(settings, capsys, typed):
    found = settings(typed, capsys)
    assert found["model"]["init_args"]["lr"] == 0.001
    assert found["data"]["init_args"]["batch_size"] == 10
    assert found["trainer"]["max_epochs"] == 3
    assert (found["pruning"]["granularity"], found["pruning"]["sparsity"]) == ("2:4", 0.5)


def test_a_config_names_others_relative_to_itself(command, capsys):
    Path("configs").mkdir()
    Path("configs/trainer.yaml").write_text("max_epochs: 7")
    Path("configs/run.yaml").write_text("trainer: trainer.yaml")
    with pytest.raises(SystemExit, match="0"):
        command("fit --config configs/run.yaml --print_config")
    assert "max_epochs: 7" in capsys.readouterr().out


def test_another_data_class_keeps_its_own_defaults(settings, capsys):
    assert settings("data: FashionMNIST", capsys)["data"]["init_args"]["image_size"] == 28


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("pruning: {keep_mac: 0.5}", "Did you mean pruning.keep_macs?"),
        ("prunning: {keep_macs: 0.5}", "prunning"),
        ("keep_macs: 0.5", "Did you mean pruning.keep_macs?"),
        ("model: {arc: resnet18}", "'arc' is not accepted"),
        ("model: {arch: resnet81}", "Did you mean resnet18"),
        ("model: resnet18", "model.arch"),
        ("model: {class_path: no_such.Module}", "No module named 'no_such'"),
        ("model: {num_classes: 3}", "the data has 10 classes"),
        ("model: tests.cli.project.Module", "--data"),
        ("pruning: {keep_macs: 50}", "For 50%, write 0.5"),
        ("pruning: {keep_macs: 50%}", "pruning.keep_macs"),
        ("pruning: {keep_macs: 0.5, speedup: 2}", "got keep_macs and speedup"),
        ("pruning: {end_epoch: 9}\ntrainer: {max_epochs: 2}", "end_epoch=9 is never reached"),
        ("data: {class_path: ImageFolder, init_args: {root: nowhere}}", "nowhere does not exist"),
        ("data: {class_path: FashionMNIST, init_args: {root: nowhere}}", "nowhere does not exist"),
        ("pruning:\n  keep_macs: 0.5\n  keep_macs: 0.2", "second time on line 3"),
        ("pruning:\n\tkeep_macs: 0.5", "line 2"),
        ("pruning: {keep_macs: 0.5}".encode("utf-16"), "utf-8"),
        ("", "run.yaml holds no"),
    ],
)
def test_a_mistake_gets_one_short_message(command, typed, cause):
    Path("run.yaml").write_bytes(typed.encode() if isinstance(typed, str) else typed)
    message = command("fit --config run.yaml --trainer.devices 1", fails=True)
    assert cause in message
    assert len(message.splitlines()) <= 6
    assert "Namespace" not in message
    assert not list(Path().rglob("*.pt"))


def test_text_that_looks_like_a_number_stays_text(settings, capsys):
    names = ["007", "008", "1e3", "1:70", "-.5"]
    found = settings(f"model:\n  classes: {names}", capsys)
    assert found["model"]["init_args"]["classes"] == names
