import socket
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from lightning.pytorch.cli import LightningCLI
from torch import nn

import prune_kit
from prune_kit.callbacks import PruningCallback
from prune_kit.recipes import Digits, ImageClassifier
from prune_kit.reporting.figures import make_figures
from tests.cli import project
from tests.cli.helpers import ROOT, macs, row
from tests.recipes.samples import write_fashion, write_images

QUIET = "--trainer.enable_progress_bar false --trainer.devices 1"
OWN = f"--model tests.cli.project.Module --data tests.cli.project.Data {QUIET}"
SHORT = f"--trainer.max_epochs 2 --trainer.limit_train_batches 2 {QUIET}"
RUN = Path("lightning_logs/version_0")


def share_of_macs(path):
    return macs(prune_kit.load(project.Module(), path), 1, 4, 6, 6) / macs(project.Module(), 1, 4, 6, 6)


@pytest.fixture
def quick_convs(monkeypatch):
    """In training, a 3×3 conv that gives one pixel leaves out the taps that meet only padding. The result is the same.

    A ResNet on 8×8 digits ends in such convs, and their backward takes half of its time on a CPU.
    """
    forward = nn.Conv2d.forward

    def quick(conv, images):
        plain = (conv.kernel_size, conv.padding, conv.dilation, conv.padding_mode) == ((3, 3), (1, 1), (1, 1), "zeros")
        height, width = images.shape[-2:]
        if conv.training and conv.weight.requires_grad and plain and max(height, width) <= min(2, *conv.stride):
            return F.conv2d(images, conv.weight[..., 1 : 1 + height, 1 : 1 + width], conv.bias, groups=conv.groups)
        return forward(conv, images)

    monkeypatch.setattr(nn.Conv2d, "forward", quick)


@pytest.mark.usefixtures("quick_convs")
def test_bare_fit_ends_with_a_table_and_a_small_model_that_the_other_commands_take(command, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("The demo must need no network."))
    monkeypatch.setattr("prune_kit.callbacks.report.make_figures", make_figures)
    printed = command("fit")
    dense = ImageClassifier(num_classes=10, image_shape=(1, 8, 8))
    before = macs(dense, 1, 1, 8, 8)
    small = prune_kit.load(dense, RUN / "pruned.pt")
    assert 0.48 <= macs(small, 1, 1, 8, 8) / before <= 0.5
    data = Digits()
    data.setup("fit")
    hits = torch.cat([small(images).argmax(1) == labels for images, labels in data.val_dataloader()])
    assert hits.float().mean() > 0.95
    assert float(row(printed, "At the end")[1]) == pytest.approx(hits.float().mean().item(), abs=0.004)
    assert all(row(printed, label) for label in ("Parameters", "MACs", "File size", "Latency "))

    assert "test_acc" in command(f"test --ckpt_path {RUN}/pruned.pt {QUIET}")
    assert "Wrote" in command(f"export {RUN}/pruned.pt --output small.pt2")
    command(f"report {RUN}")
    assert "network.layer4.1.conv2" in Path("report.html").read_text(encoding="utf-8")


def test_own_classes_keep_their_own_defaults(command):
    """The classifier has an lr too, and jsonargparse would carry its value over."""
    command(f"fit {OWN} --pruning.keep_macs 0.3")
    saved = yaml.safe_load((RUN / "config.yaml").read_text())
    assert saved["model"]["init_args"] == {"width": 32, "lr": 0.02}
    assert 0.2 < share_of_macs(RUN / "pruned.pt") <= 0.3


def test_a_module_with_its_own_data_gets_none_of_ours(command):
    command(f"fit --model tests.cli.project.ModuleWithData {QUIET}")
    assert share_of_macs(RUN / "pruned.pt") <= 0.5


def test_the_saved_config_repeats_the_run(command):
    command(f"fit {OWN} --trainer.accelerator cpu --pruning.granularity 2:4")
    command(f"fit --config {RUN}/config.yaml")
    first, second = (torch.load(path)["state_dict"] for path in sorted(Path().rglob("pruned.pt")))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert (first["net.3.weight"] == 0).float().mean() == 0.5


def test_resuming_needs_the_runs_target(command):
    command(f"fit {OWN} --pruning.keep_macs 0.7 --trainer.max_epochs 2")
    resume = f"--ckpt_path {next(RUN.rglob('*.ckpt'))} --trainer.max_epochs 3"
    assert "needs a target" in command(f"fit {OWN} {resume}", fails=True)
    command(f"fit --config {RUN}/config.yaml {resume}")
    assert share_of_macs("lightning_logs/version_1/pruned.pt") == share_of_macs(RUN / "pruned.pt")
    assert torch.load(next(Path("lightning_logs/version_1").rglob("*.ckpt")))["global_step"] == 12


@pytest.mark.parametrize(
    "options", ["keep_macs 0.5", "shrink_at_target true", "module net", "granularity 2:4", "dimensions resolution"]
)
def test_resuming_a_finished_run_writes_its_model_again(command, options):
    data = "--data tests.cli.project.LargeImages" * ("resolution" in options)
    command(f"fit {OWN} {data} --pruning.{options} --trainer.max_epochs 2")
    printed = command(f"fit --config {RUN}/config.yaml --ckpt_path {next(RUN.rglob('*.ckpt'))}")
    first, second = (torch.load(path) for path in sorted(Path().rglob("pruned.pt")))
    torch.testing.assert_close(first.pop("state_dict"), second.pop("state_dict"), atol=0, rtol=0)
    assert first == second
    assert "not pruned further" in printed


def test_a_finished_dense_run_is_not_passed_off_as_pruned(command):
    command(f"fit {OWN} --pruning.keep_macs 1 --trainer.max_epochs 1")
    torch.save(torch.load(next(RUN.rglob("*.ckpt"))) | {"callbacks": {}}, "dense.ckpt")
    printed = command(f"fit {OWN} --pruning.keep_macs 0.5 --trainer.max_epochs 1 --ckpt_path dense.ckpt")
    assert "raise --trainer.max_epochs" in printed
    assert list(Path().rglob("pruned.pt")) == [RUN / "pruned.pt"]


def test_fit_fine_tunes_what_prune_wrote(command):
    command("prune tests.cli.project.Module --input_shape [1,4,6,6] --keep_macs 0.4")
    command(f"fit {OWN} --ckpt_path pruned.pt --pruning.keep_macs 1")
    assert share_of_macs(RUN / "pruned.pt") == share_of_macs("pruned.pt")
    assert share_of_macs(next(RUN.rglob("*.ckpt"))) == share_of_macs("pruned.pt")
    images, labels = project.samples()
    before, after = (
        F.cross_entropy(prune_kit.load(project.Module(), path).eval()(images), labels)
        for path in ("pruned.pt", RUN / "pruned.pt")
    )
    assert after < before / 2


def test_pruning_a_submodule_saves_the_whole_module(command):
    command(f"fit --model tests.cli.project.Wrapper --data tests.cli.project.Data --pruning.module net {QUIET}")
    saved, checkpoint = (next(RUN.rglob(name)) for name in ("pruned.pt", "*.ckpt"))
    torch.testing.assert_close(*(prune_kit.load(project.Wrapper(), path).state_dict() for path in (saved, checkpoint)))


def test_a_runtime_given_as_a_dict_is_saved_in_the_config(command):
    runtime = {"name": "tests.cli.test_verbs.seconds_by_macs", "batch_size": 3}
    printed = command(f'fit {OWN} --trainer.accelerator cpu --pruning.speedup 2 --pruning.runtime "{runtime}"')
    assert "input 3×" in printed and yaml.safe_load((RUN / "config.yaml").read_text())["pruning"]["runtime"] == runtime


def test_fit_takes_speedup_and_calibration(command):
    timed = "--pruning.speedup 2 --pruning.round_to 1 --pruning.runtime tests.cli.test_verbs.seconds_by_macs"
    command(f"fit {OWN} --trainer.accelerator cpu {timed} --pruning.calibration_batches 2")
    assert 0.97 * 2 <= 1 / share_of_macs(RUN / "pruned.pt") <= 1.1 * 2


@pytest.mark.parametrize(
    "path", sorted(p for p in ROOT.glob("configs/*.yaml") if "trainer:" in p.read_text()), ids=lambda path: path.stem
)
def test_each_config_runs(command, monkeypatch, path):
    """With a small network and small data in place of its own."""
    config = yaml.safe_load(path.read_text())
    kind = config["data"]["class_path"].rpartition(".")[2]
    options = "--model.arch squeezenet1_1 --model.weights null --model.compile false --model.lr 1e-3"
    options += " --trainer.precision 32 --trainer.enable_checkpointing false --data.batch_size 4 --data.image_size 16"
    if kind == "FashionMNIST":
        options += f" --data.root {write_fashion(Path('fashion'))}"
    elif kind == "ImageFolder":
        options += f" --data.root {write_images(Path('images'))} --data.num_workers 0"
        options += " --pruning.runtime tests.cli.test_fit.seconds_by_size" * ("speedup" in config["pruning"])
    elif kind == "CIFAR10":
        pictures = torch.randint(256, (12, 3, 32, 32), dtype=torch.uint8), torch.arange(12) % 10
        monkeypatch.setattr(prune_kit.recipes.CIFAR10, "_read", lambda *_, **__: pictures)
        options += " --data.download false"
    printed = command(f"fit --config {path} {options} {SHORT} --pruning.start_epoch 1 --pruning.end_epoch 1")
    if target := config["pruning"].get("keep_macs"):
        assert float(row(printed, "MACs")[-1].rstrip("×")) == pytest.approx(target, abs=0.02)
    elif "speedup" in config["pruning"]:
        assert float(row(printed, "Parameters")[-1].rstrip("×")) == pytest.approx(1 / 1.5, abs=0.07)
    else:
        assert "of the weights are zero" in printed


def seconds_by_size(model, *_, **__) -> float:
    return sum(map(torch.numel, model.parameters())) * 1e-9


@pytest.mark.parametrize("path", sorted(ROOT.glob("callbacks/*.yaml")), ids=lambda path: path.stem)
@pytest.mark.usefixtures("command")
def test_each_preset_stacks_onto_another_cli_and_keeps_its_callbacks(path):
    own = [{"class_path": "EarlyStopping", "init_args": {"monitor": "val_loss"}}, "LearningRateMonitor"]
    Path("own.yaml").write_text(yaml.safe_dump({"trainer": {"max_epochs": 3, "devices": 1, "callbacks": own}}))
    args = ["fit", "--config", "own.yaml", "--config", str(path)]
    if path.stem == "speedup":
        args += ["--trainer.callbacks.runtime", "tests.cli.test_fit.seconds_by_size"]
    cli = LightningCLI(project.Module, project.Data, args=args)
    kinds = [type(callback) for callback in cli.trainer.callbacks]
    assert {EarlyStopping, LearningRateMonitor, PruningCallback} <= set(kinds)
    summary = cli.trainer.callbacks[kinds.index(PruningCallback)].pruner.summary()
    assert summary["progress"] == 1
    assert summary["params"]["kept"] < 0.75 * summary["params"]["dense"]


def test_a_preset_replaces_a_configs_pruning_section(command):
    Path("run.yaml").write_text("pruning: {keep_macs: 0.9}")
    line = f"fit {OWN} --config run.yaml --config {ROOT}/callbacks/half_macs.yaml"
    assert "--trainer.callbacks.keep_macs" in command(f"{line} --pruning.keep_macs 0.3", fails=True)
    assert "one preset" in command(f"{line} --config {ROOT}/callbacks/two_four.yaml", fails=True)
    command(f"{line} --trainer.callbacks.keep_macs 0.3")
    assert 0.2 < share_of_macs(RUN / "pruned.pt") <= 0.3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_image_is_named(command, workers):
    broken = write_images(Path("images"), count=2) / "red" / "0.png"
    broken.write_bytes(broken.read_bytes()[:40])
    data = f"--data ImageFolder --data.root images --data.image_size 16 --data.num_workers {workers}"
    message = command(f"fit --model.arch squeezenet1_1 {data} {SHORT}", fails=True)
    assert f"{broken} can't be read" in message


def test_a_bug_in_the_users_module_is_located(command, monkeypatch):
    line = f"fit --model tests.cli.project.Buggy --data tests.cli.project.Data {QUIET}"
    assert f"It arose in {project.__file__}, line" in command(line, fails=True)
    monkeypatch.setenv("PRUNE_KIT_DEBUG", "1")
    with pytest.raises(ValueError, match="a bug"):
        command(line)
