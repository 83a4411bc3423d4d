"""Resuming, choosing the best checkpoint, stopping early, and loading."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint

import prune_kit
from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import Module, Network, Watch, fit, loader, samples, share_of_macs, trainer_with, zeros
from tests.helpers import relative_error, same_state

RAMP = {"start_epoch": 1, "end_epoch": 3, "verbose": False}
FORMATS = Path(__file__).parent / "formats"


def fit_and_save(module, *callbacks, ckpt_path=None, checkpoint=None, **options):
    checkpoint = ModelCheckpoint(".", "{step}", **({"save_top_k": -1} | (checkpoint or {})))
    return fit(module, *callbacks, checkpoint, enable_checkpointing=True, ckpt_path=ckpt_path, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shrink_at_target": True},
        {"criterion": "l1"},
        {"criterion": "random", "scope": "global"},
        {"criterion": "taylor", "penalty": 1e-3},
        {"calibration_batches": 2},
        {"distill": 1.0, "shrink_at_target": True},
        {"granularity": "kernel"},
        {"granularity": "weight", "rewind_epoch": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("averaged", [False, True])
def test_resuming_at_an_epoch_is_bit_exact(options, averaged):
    def run(path=None):
        callbacks = [PruningCallback(keep_macs=0.4, **RAMP, **options), *[EMAWeightAveraging(decay=0.8)] * averaged]
        (fit if path else fit_and_save)(module := Module(), *callbacks, ckpt_path=path, limit_val_batches=1)
        return module

    unbroken = run().state_dict()
    for step in (8, 16) if averaged else (4, 12, 16):
        assert same_state(run(f"step={step}.ckpt"), unbroken), step


def by_step():
    return PruningCallback(
        granularity="weight", sparsity=0.8, start_step=2, end_step=14, every_n_steps=3, schedule="linear", verbose=False
    )


def positions(path=None, *callbacks, **options):
    module, pruning = Module(), by_step()
    watch = Watch(lambda trainer: (trainer.global_step, (pruning.pruner.progress, module.network.head.weight == 0)))
    fit_and_save(module, pruning, watch, *callbacks, ckpt_path=path, checkpoint={"every_n_train_steps": 1}, **options)
    return dict(watch.seen)


def test_a_killed_process_resumes_within_its_epoch():
    script = (
        "import os, torch; from tests.callbacks.test_checkpoints import *; torch.set_num_threads(1);"
        "positions(None, Watch(lambda trainer: trainer.global_step == 6 and os.kill(os.getpid(), 9)))"
    )
    root = str(Path(__file__).parents[2])
    killed = subprocess.run([sys.executable, "-c", f"import sys; sys.path.append({root!r}); {script}"])
    assert killed.returncode == -signal.SIGKILL
    resumed, unbroken = positions("step=6.ckpt"), positions()
    assert min(resumed) == 6
    assert torch.equal(resumed[6][1], unbroken[6][1])
    assert all(resumed[step][0] == unbroken[step][0] for step in range(6, 20))


def test_resuming_with_a_deeper_target_goes_on_to_it():
    fit_and_save(Module(), PruningCallback(keep_macs=0.6, **RAMP))
    fit(Module(), deeper := PruningCallback(keep_macs=0.3, verbose=False), ckpt_path="step=20.ckpt", max_epochs=8)
    assert 0.2 < share_of_macs(deeper.pruner.shrink().network) <= 0.3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep_macs": 0.9}, "don't come back"),
        ({"keep_params": 0.3}, "had keep_macs as its target"),
        ({"keep_macs": 0.5, "granularity": "kernel"}, "granularity='channel'"),
        ({"keep_macs": 0.5, "module": "network"}, "module=None"),
    ],
)
def test_resuming_with_options_that_cannot_follow(options, cause):
    fit_and_save(Module(), PruningCallback(keep_macs=0.5, **RAMP))
    with pytest.raises(ValueError, match=cause):
        fit(Module(), PruningCallback(**options), ckpt_path="step=16.ckpt")


def test_a_dense_checkpoint_gets_a_ramp_over_what_is_left():
    fit_and_save(Module())
    pruning = PruningCallback(keep_macs=0.5, verbose=False)
    fit(Module(), pruning, watch := Watch(lambda _: pruning.pruner.progress), ckpt_path="step=20.ckpt", max_epochs=15)
    assert watch.seen[0] < 0.5
    assert len(set(watch.seen)) > 4
    assert watch.seen[-8] == 1


class Spoilt(Module):
    """Scores worse with each zero and each epoch, so the best of all epochs is the first."""

    def validation_step(self, batch):
        self.log("val_loss", self.network(batch[0]).mean() * 1e-3 + zeros(self) + 0.01 * self.epochs)

    test_step = validation_step

    def on_train_epoch_start(self):
        self.epochs += 1

    def __init__(self):
        super().__init__()
        self.register_buffer("epochs", torch.zeros(()))


@pytest.mark.parametrize("shrink", [False, True])
@pytest.mark.parametrize("weights_only", [False, True])
def test_the_best_checkpoint_is_on_target_and_scores_what_was_recorded(shrink, weights_only):
    best = {"monitor": "val_loss", "save_top_k": 1, "save_weights_only": weights_only}
    pruning = PruningCallback(keep_macs=0.5, shrink_at_target=shrink, **RAMP)
    trainer = fit_and_save(Spoilt(), pruning, checkpoint=best, max_epochs=6)
    assert [path.name for path in Path().glob("*.ckpt")] == ["step=16.ckpt"]
    recorded = float(trainer.checkpoint_callback.best_model_score)
    assert trainer.test(ckpt_path="best", dataloaders=loader(), verbose=False)[0]["val_loss"] == pytest.approx(recorded)
    fresh = trainer_with(PruningCallback(keep_macs=0.5))
    assert fresh.test(Spoilt(), loader(), "step=16.ckpt", False)[0]["val_loss"] == pytest.approx(recorded)
    assert share_of_macs(prune_kit.load(Network(), "step=16.ckpt")) <= 0.5


@pytest.mark.parametrize("choice", [{"monitor": "val_loss"}, {}], ids=str)
def test_a_best_checkpoint_from_before_the_target_is_named(choice, recwarn):
    def warned(epochs):
        recwarn.clear()
        pruning = PruningCallback(keep_macs=0.5, start_epoch=2, end_epoch=2, verbose=False)
        fit_and_save(
            Module(), pruning, checkpoint={"save_top_k": 1} | choice, max_epochs=epochs, check_val_every_n_epoch=2
        )
        return any("from before the pruning target" in str(warning.message) for warning in recwarn)

    assert warned(3)
    assert not warned(4)


class Wakes(Module):
    """Once it trains, its output depends on a width, which no rehearsal at the start can see."""

    def __init__(self):
        super().__init__()
        self.network.register_buffer("gain", torch.zeros(()))
        self.network.stem.register_forward_hook(lambda _, __, out: out * (1 + self.network.gain * out.shape[1] / 32))

    def on_train_batch_end(self, *_):
        self.network.gain.fill_(1)


def test_a_cut_that_differs_from_the_masked_model_is_an_error_and_never_loads():
    module = Wakes()
    with pytest.raises(RuntimeError, match="would not equal the masked one"):
        fit_and_save(module, PruningCallback(keep_macs=0.15, start_epoch=1, end_epoch=1, verbose=False), max_epochs=2)
    with pytest.raises(ValueError, match="would not equal the masked one"):
        prune_kit.load(Wakes(), "step=8.ckpt")
    assert same_state(Wakes.load_from_checkpoint("step=8.ckpt", weights_only=True), module.state_dict())


def test_early_stopping_waits_for_the_target_and_starts_afresh():
    trainer = fit(Spoilt(), EarlyStopping("val_loss", patience=2), PruningCallback(keep_macs=0.5, **RAMP), max_epochs=9)
    assert trainer.current_epoch == 6  # the target at 3, and two epochs that are no better


def test_every_checkpoint_loads_as_the_model_that_it_saved():
    module, pruning, images = Module(), PruningCallback(keep_macs=0.4, **RAMP), samples()[0]
    fit_and_save(module, pruning)
    for path in Path().glob("*.ckpt"):
        masked = Module.load_from_checkpoint(path, weights_only=True).eval()
        for small in (prune_kit.load(Module(), path).network, prune_kit.load(Network(), path)):
            assert relative_error(small.eval()(images), masked.network(images)) < 1e-5
    assert share_of_macs(prune_kit.load(Network(), "step=4.ckpt")) == 1
    assert share_of_macs(prune_kit.load(Network(), "step=20.ckpt")) <= 0.4


def test_a_checkpoint_of_format_1_loads_and_resumes():
    """Written after epoch 1 by a run with the options below."""
    path = FORMATS / "callback-1.ckpt"
    masked = Module.load_from_checkpoint(path, width=4, weights_only=True).eval()
    small = prune_kit.load(Module(width=4), path).eval()
    assert sum(map(torch.numel, small.parameters())) < sum(map(torch.numel, masked.parameters()))
    assert relative_error(small.network(samples()[0]), masked.network(samples()[0])) < 1e-5
    pruning = PruningCallback(keep_macs=0.4, round_to=1, criterion="taylor", distill=1.0, **RAMP)
    fit(Module(width=4), pruning, ckpt_path=path)
    assert [row["epoch"] for row in pruning.history] == [0, 1, 2, 3, 4]
    assert pruning.pruner.progress == 1
