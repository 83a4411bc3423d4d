"""The cut falls inside the run that really happens, whichever of the Trainer's limits ends it."""

from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, timer
from torch.utils.data import DataLoader, IterableDataset

from prune_kit.callbacks import PruningCallback
from prune_kit.recipes import ImageClassifier
from tests.callbacks.helpers import Module, Watch, fit, loader, samples
from tests.callbacks.test_ramp import Stream
from tests.helpers import same_state

TWENTY_SECONDS = {"max_time": {"seconds": 20}}


@pytest.fixture
def clock(monkeypatch):
    """A callback under which each batch takes one second, by the Timer's clock."""
    ticks = Watch(lambda _: None)
    monkeypatch.setattr(timer, "time", SimpleNamespace(monotonic=lambda: float(len(ticks.seen))))
    return ticks


def progress(*callbacks, ramp=None, **options):
    pruning = PruningCallback(granularity="kernel", sparsity=0.5, verbose=False, **ramp or {})
    watch = Watch(lambda _: pruning.pruner.progress)
    fit(Module(width=8), pruning, watch, *callbacks, limit_val_batches=1, **options)
    return watch.seen


@pytest.mark.parametrize(
    ("limits", "steps"),
    [
        ({"max_epochs": None}, 20),
        ({"max_epochs": 10_000}, 20),
        ({"max_steps": 10_000}, 20),
        ({"max_epochs": None, "data": DataLoader(Stream(), 8)}, 20),
        ({"max_epochs": None, "min_epochs": 10}, 40),
        ({"max_epochs": None, "min_steps": 40}, 40),
    ],
)
def test_the_ramp_follows_the_clock_and_the_minimums_that_outlast_it(clock, limits, steps):
    seen = progress(clock, **TWENTY_SECONDS, **limits)
    assert len(seen) == steps
    assert seen[0] == 0 < seen[steps // 10] < 1
    assert seen.index(1) == pytest.approx(0.3 * steps, abs=1)


def test_a_time_limit_that_is_far_off_changes_nothing(clock):
    assert progress(clock, max_time={"days": 1}) == progress()


def test_a_given_start_holds_under_a_time_limit(clock):
    seen = progress(clock, ramp={"start_epoch": 2}, max_epochs=None, **TWENTY_SECONDS)
    assert seen == [0] * 8 + [1] * 12


def test_a_dense_checkpoint_gets_a_ramp_over_the_time_that_is_left(clock):
    fit(Module(width=8), clock, max_epochs=None, **TWENTY_SECONDS).save_checkpoint("dense.ckpt")
    seen = progress(clock, ckpt_path="dense.ckpt", max_epochs=None, max_time={"seconds": 40})
    assert seen[0] == 0
    assert seen.index(1) == pytest.approx(6, abs=1)


def test_a_run_resumed_on_its_ramp_keeps_its_place_on_the_clock(clock):
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1)
    unbroken = progress(clock, saver, max_epochs=None, enable_checkpointing=True, **TWENTY_SECONDS)
    assert progress(clock, ckpt_path="step=4.ckpt", max_epochs=None, **TWENTY_SECONDS) == unbroken[4:]


@pytest.mark.parametrize("most", [None, -1])
@pytest.mark.parametrize("least", [{"min_epochs": 5}, {"min_steps": 20}], ids=str)
def test_a_run_that_only_early_stopping_ends_is_cut_within_its_minimum(most, least):
    seen = progress(EarlyStopping("val_loss", stopping_threshold=1e9), max_epochs=most, **least)
    assert len(seen) == 20
    assert seen.index(1) == pytest.approx(6, abs=1)


def test_a_stream_that_ends_long_before_max_steps():
    seen = progress(data=DataLoader(Stream(), 8), max_epochs=5, max_steps=10_000)
    assert len(seen) == 20
    assert seen.index(1) == 6


@pytest.mark.parametrize(
    ("data", "limits"),
    [(DataLoader(Stream(), 8), {"max_epochs": 1, "max_steps": 100}), (iter(list(loader())), {"max_epochs": 5})],
)
def test_a_stream_whose_end_cannot_be_known_is_refused_before_training(data, limits):
    module = Module()
    with pytest.raises(ValueError, match=r"no length.*end_step"):
        fit(module, PruningCallback(keep_macs=0.5), data=data, **limits)
    assert same_state(module, Module().state_dict())


def test_a_stream_that_runs_dry_is_not_cut_after_its_last_batch():
    class Once(IterableDataset):
        left = zip(*samples())

        def __iter__(self):
            return self.left

    pruning = PruningCallback(keep_macs=0.5, start_epoch=2, end_epoch=2, verbose=False)
    with pytest.warns(UserWarning, match="ended short"):
        fit(Module(), pruning, data=DataLoader(Once(), 8))
    assert not pruning.on_target


@pytest.mark.parametrize("shrink", [False, True])
@pytest.mark.parametrize("path", [None, "end.ckpt"])
def test_the_pruner_outlives_a_fit_with_nothing_to_do(shrink, path):
    module, pruning = Module(), PruningCallback(keep_macs=0.5, shrink_at_target=shrink, verbose=False)
    trainer = fit(module, pruning, max_epochs=2)
    trainer.save_checkpoint("end.ckpt")
    before = pruning.pruner.shrink().state_dict()
    trainer.fit(module, loader(), loader(), ckpt_path=path)
    assert pruning.pruner.progress == 1
    torch.testing.assert_close(pruning.pruner.shrink().state_dict(), before, rtol=0, atol=0)


def test_the_built_in_classifiers_rate_follows_the_clock(clock):
    module = ImageClassifier(arch="squeezenet1_1", num_classes=4, image_shape=(3, 32, 32), lr=1e-3)
    data = DataLoader([(torch.zeros(3, 32, 32), 0)] * 4, 2)
    watch = Watch(lambda trainer: trainer.optimizers[0].param_groups[0]["lr"])
    fit(module, clock, watch, data=data, limit_val_batches=0, max_epochs=None, max_time={"seconds": 10})
    assert max(watch.seen[:4]) > 0.9e-3 and watch.seen[-1] < 0.1e-3
