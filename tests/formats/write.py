"""Writes a file of each kind, and its outputs. Run `python -m tests.formats.write VERSION` at a release."""

import contextlib
import copy
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import Callback

import prune_kit
from prune_kit.callbacks import PruningCallback
from prune_kit.cli import main
from prune_kit.recipes import ImageClassifier
from tests.formats.models import CUTS, PRUNERS, RUNS, Task, fit, images, write_photos


@torch.no_grad()
def record(model):
    """The outputs, and the number of parameters."""
    return {"outputs": copy.deepcopy(model).eval()(images(3)), "params": sum(map(torch.numel, model.parameters()))}


def models(folder):
    for name, (build, options) in CUTS.items():
        torch.manual_seed(0)
        small = prune_kit.prune(build().eval(), images(2), [images(32)], recover=2, **options)
        prune_kit.save(small, folder / f"{name}.pt")
        prune_kit.save(small, folder / f"{name}.safetensors")
        torch.save(small.state_dict(), folder / f"{name}.state_dict")
        torch.save(small, folder / f"{name}.pickle")
        yield name, record(small)


def pruners(folder):
    for name, (build, options) in PRUNERS.items():
        torch.manual_seed(0)
        pruner = prune_kit.Pruner(model := build().eval(), images(2), **options)
        for stage, progress in {"before": 0, "halfway": 0.5, "after": 1, "shrunk": 1}.items():
            pruner.step(progress, calibration=[images(32)])
            if stage == "shrunk":
                pruner.shrink_in_place()
            torch.save((pruner.state_dict(), model.state_dict()), folder / f"pruner-{name}-{stage}.pt")
            yield f"pruner-{name}-{stage}", record(pruner.shrink())


class Saving(Callback):
    def __init__(self, prefix, pruning):
        self.prefix, self.pruning, self.records = prefix, pruning, {}

    def on_train_epoch_end(self, trainer, task):
        if stage := {1: "before", 2: "after"}.get(trainer.current_epoch):
            trainer.save_checkpoint(f"{self.prefix}-{stage}.ckpt")
            self.records[f"{self.prefix.name}-{stage}"] = record(self.pruning.pruner.shrink())


def runs(folder):
    for name, (build, options) in RUNS.items():
        torch.manual_seed(0)
        pruning = PruningCallback(**options, verbose=False)
        fit(Task(build), pruning, saving := Saving(folder / f"run-{name}", pruning))
        yield from saving.records.items()


def command(folder):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_photos(Path("photos"))
        line = (
            "fit --data photos --data.image_size 16 --data.num_workers 0 --data.batch_size 6 --trainer.max_epochs 8 "
            "--trainer.logger false --trainer.accelerator cpu --pruning.keep_params 0.0005 --pruning.round_to 1"
        )
        sys.argv = ["prune-kit"]
        assert main(line.split()) == 0
        shutil.copy("pruned.pt", folder / "command.pt")
    yield "command", record(prune_kit.load(ImageClassifier(num_classes=2, small_stem=True), folder / "command.pt"))


if __name__ == "__main__":
    (release := Path(__file__).resolve().with_name(sys.argv[1])).mkdir()
    expected = {name: found for kind in (models, pruners, runs, command) for name, found in kind(release)}
    torch.save(expected, release / "expected.pt")
