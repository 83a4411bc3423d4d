"""What watches a metric counts only the epochs on target, and an earlier run's checkpoints stay."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

import prune_kit
from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import Module, Network, Watch, fit, loader, share_of_macs
from tests.callbacks.test_checkpoints import RAMP, Spoilt


class Plateau(Spoilt):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1e-2)
        config = {"scheduler": ReduceLROnPlateau(optimizer, patience=1), "monitor": "val_loss"}
        return {"optimizer": optimizer, "lr_scheduler": config | {"strict": False}}


class StepsItself(Plateau):
    def configure_optimizers(self):
        both = super().configure_optimizers()
        self.plateau = both["lr_scheduler"]["scheduler"]
        return both["optimizer"]

    def on_train_epoch_end(self):
        self.plateau.step(self.trainer.callback_metrics["val_loss"])


def rates(module, **options):
    watch = Watch(lambda trainer: trainer.optimizers[0].param_groups[0]["lr"])
    fit(module, PruningCallback(keep_macs=0.5, **RAMP), watch, data=loader(8), validation=loader(8), **options)
    return watch.seen


@pytest.mark.parametrize("module", [Plateau, StepsItself])
def test_a_plateau_scheduler_waits_for_the_target_and_starts_afresh(module):
    # Epoch 3 is the first on target, and epochs 4 and 5 use up the patience.
    assert rates(module(), max_epochs=7) == pytest.approx([1e-2] * 6 + [1e-3])


def test_a_plateau_scheduler_forgets_a_score_that_is_left_from_before_the_cut():
    # Epoch 3 is on target, but still shows the score of epoch 2. Epoch 5 has the first of its own.
    assert rates(Plateau(), max_epochs=9, check_val_every_n_epoch=3)[:8] == pytest.approx([1e-2] * 8)


def saving(module, *callbacks, monitor="val_loss", saver=None, **options):
    saver = ModelCheckpoint("run", monitor=monitor, **{"save_last": True} | (saver or {}))
    fit(module, *callbacks, saver, data=loader(8), validation=loader(8), enable_checkpointing=True, **options)
    return saver


def files():
    return {path: path.read_bytes() for path in Path("run").iterdir()}


@pytest.mark.parametrize("monitor", ["val_loss", None])
@pytest.mark.parametrize("earlier", [None, 1, 0.8])
def test_an_earlier_runs_checkpoints_stay_as_they_are(monitor, earlier):
    callbacks = [PruningCallback(keep_macs=earlier, verbose=False)] if earlier else []
    saving(Spoilt(), *callbacks, monitor=monitor, max_epochs=2)
    before = files()
    pruning = PruningCallback(keep_macs=0.4, verbose=False)
    saver = saving(Spoilt(), pruning, monitor=monitor, max_epochs=6, ckpt_path="run/last.ckpt")
    assert before.items() < files().items()
    assert len(files()) == 4
    for path in (saver.best_model_path, saver.last_model_path):
        assert share_of_macs(prune_kit.load(Network(), path)) <= 0.4


SAME_NAMES = {"filename": "best", "enable_version_counter": False}


@pytest.mark.parametrize(("earlier", "last", "resumes"), [(None, True, True), (None, "link", False), (0.8, True, True)])
def test_with_no_version_counter_only_files_of_the_same_target_are_overwritten(earlier, last, resumes):
    def run(keep_macs, epochs, path=None):
        callbacks = [PruningCallback(keep_macs=keep_macs, verbose=False)] if keep_macs else []
        saver = SAME_NAMES | {"save_last": last}
        return saving(Module(), *callbacks, monitor=None, saver=saver, max_epochs=epochs, ckpt_path=path)

    run(earlier, 2)
    before = files()
    with pytest.warns(UserWarning, match=r"best\.ckpt is not from a run with this pruning target.*best-v1\.ckpt"):
        run(0.4, 4, "run/last.ckpt" if resumes else None)
    for epochs, path in [(5, "run/last-v1.ckpt"), (3, None)]:  # it goes on, and then it starts over
        saver = run(0.4, epochs, path)
        assert before.items() < files().items() and len(files()) == 4
        assert torch.load(saver.last_model_path)["epoch"] == epochs - 1
        assert share_of_macs(prune_kit.load(Network(), saver.best_model_path)) <= 0.4


def test_a_checkpoint_after_an_exception_leaves_the_dense_ones_alone():
    options = {"filename": "best", "save_on_exception": True}
    saving(Module(), saver=options, max_epochs=1)
    before, saver = files(), ModelCheckpoint("run", monitor="val_loss", save_last=True, **options)
    failing = Watch(lambda trainer: 1 / (trainer.global_step - 2))
    with pytest.raises(ZeroDivisionError):
        pruning = PruningCallback(keep_macs=0.4, end_step=2, verbose=False)
        fit(Module(), pruning, failing, saver, enable_checkpointing=True, ckpt_path="run/last.ckpt")
    assert before.items() < files().items() and torch.load("run/best-v1.ckpt")["global_step"] == 2
    assert not [name for name in vars(saver) if callable(getattr(ModelCheckpoint, name, None))]


def test_a_resumed_run_goes_on_replacing_its_own_checkpoints():
    saving(Module(), PruningCallback(keep_macs=0.4, verbose=False), monitor=None, max_epochs=2)
    saving(Module(), PruningCallback(keep_macs=0.4, verbose=False), monitor=None, ckpt_path="run/last.ckpt")
    assert sorted(path.name for path in files()) == ["epoch=4-step=5.ckpt", "last.ckpt"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dimensions": "all", "recover": 2, "shrink_at_target": True},
        {"penalty": 0.1, "distill": 1.0, "rewind_epoch": 0, "calibration_batches": 2, "end_epoch": 3},
    ],
    ids=str,
)
def test_keeping_everything_is_an_exact_control(options):
    def run(folder, *callbacks):
        torch.manual_seed(0)
        module, saver = Plateau(), ModelCheckpoint(folder, monitor="val_loss", save_top_k=2, save_last=True)
        module.network.body.append(nn.Dropout(0.2))
        others = saver, EarlyStopping("val_loss", patience=4), EMAWeightAveraging(decay=0.5)
        fit(module, *callbacks, *others, data=loader(16, shuffle=True), max_epochs=20, enable_checkpointing=True)
        saved = {path.name: torch.load(path)["state_dict"] for path in Path(folder).iterdir()}
        return module.state_dict(), saved

    control = PruningCallback(keep_macs=1, verbose=False, **options)
    torch.testing.assert_close(run("control", control), run("plain"), rtol=0, atol=0)
