"""When pruning happens, and what is refused before training."""

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.strategies import Strategy
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import QUIET, Module, Watch, fit, loader, samples, watch_zeros
from tests.helpers import same_state


def sparsities(options, **trainer):
    pruning = PruningCallback(granularity="kernel", sparsity=0.8, verbose=False, **options)
    fit(Module(), pruning, watch := watch_zeros(), **trainer)
    return watch.seen


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("one_shot", [0, 1, 1, 1, 1]),
        ("linear", [0, 1 / 3, 2 / 3, 1, 1]),
        ("cubic", [0, 19 / 27, 26 / 27, 1, 1]),
        (lambda done: done**2, [0, 1 / 9, 4 / 9, 1, 1]),
    ],
)
def test_schedules_by_epoch(schedule, expected):
    seen = sparsities({"schedule": schedule, "start_epoch": 1, "end_epoch": 3})
    assert seen == pytest.approx([0.8 * share for share in expected for _ in range(4)], abs=0.002)


def test_a_schedule_by_step():
    seen = sparsities({"schedule": "linear", "start_step": 2, "end_step": 8, "every_n_steps": 2}, max_steps=10)
    assert seen == pytest.approx([0, 0, 0.2, 0.2, 0.4, 0.4, 0.6, 0.6, 0.8, 0.8], abs=0.002)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*samples())


@pytest.mark.parametrize("length", [{"max_epochs": 5}, {"max_epochs": 1}, {"max_steps": 20}], ids=str)
@pytest.mark.parametrize("data", [loader(), DataLoader(Stream(), 8)], ids=["sized", "iterable"])
def test_the_default_ramp_ends_well_within_the_run(length, data):
    seen = sparsities({}, data=data, **length)
    assert seen == sorted(seen)
    assert seen[len(seen) * 3 // 4] == pytest.approx(0.8, abs=0.002)


def test_a_run_of_one_batch_reaches_its_target():
    assert sparsities({}, data=loader(8), max_epochs=1) == pytest.approx([0.8], abs=0.002)


def test_a_run_that_ends_short_says_so():
    stop = Watch(lambda trainer: setattr(trainer, "should_stop", trainer.global_step > 4))
    with pytest.warns(UserWarning, match="ended short of the pruning target"):
        fit(Module(), PruningCallback(keep_macs=0.5, start_epoch=1, end_epoch=4), stop)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start_epoch": 3, "end_epoch": 2}, "start_epoch=3 comes after end_epoch=2"),
        ({"start_epoch": -1}, "start_epoch"),
        ({"start_epoch": 1, "end_step": 9}, "not a mix"),
        ({"every_n_steps": 0}, "every_n_steps"),
        ({"schedule": "cubical"}, "schedule must be"),
        ({"schedule": lambda done: 1 - done}, "never fall"),
        ({"schedule": lambda done: done / 2}, r"schedule\(1.0\) must be 1"),
        ({"granularity": "kernel", "shrink_at_target": True}, "shrink_at_target needs"),
        ({"criterion": "second_order"}, "calibration_batches"),
        ({"penalty": -1}, "penalty"),
    ],
)
def test_an_impossible_option_is_refused_when_it_is_given(options, cause):
    with pytest.raises(ValueError, match=cause):
        PruningCallback(sparsity=0.5, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep_macs": 0.5, "end_epoch": 5}, "end_epoch=5 is never reached"),
        ({"keep_macs": 0.5, "end_step": 20}, "end_step=20 is never reached"),
        ({"keep_macs": 1e-5}, "furthest reachable"),
        ({"keep_macs": 0.5, "module": "netwrk"}, "Nearest: 'network'"),
        ({"keep_macs": 0.5, "ignore": ["network.stm"]}, "matches nothing"),
    ],
)
def test_an_impossible_run_is_refused_before_its_first_step(options, cause):
    module = Module()
    with pytest.raises(ValueError, match=cause):
        fit(module, PruningCallback(**options))
    assert same_state(module, Module().state_dict())


def test_an_endless_run_needs_an_end():
    with pytest.raises(ValueError, match="Give end_epoch"):
        fit(Module(), PruningCallback(keep_macs=0.5), max_epochs=-1)


def test_a_model_with_no_conv():
    module = Module()
    module.network = nn.Sequential(nn.Flatten(), nn.Linear(108, 4))
    with pytest.raises(ValueError, match="no convolution"):
        fit(module, PruningCallback(granularity="kernel", sparsity=0.5))


def test_the_other_lightning_package_is_named():
    class Theirs(pytorch_lightning.LightningModule):
        def training_step(self, batch):
            pass

        def configure_optimizers(self):
            pass

    trainer = pytorch_lightning.Trainer(callbacks=[PruningCallback(keep_macs=0.5)], accelerator="cpu", **QUIET)
    with pytest.raises(TypeError, match="comes from pytorch_lightning"):
        trainer.fit(Theirs(), loader())


def test_an_unknown_strategy_is_refused_by_name():
    class Homemade(Strategy):
        root_device, is_global_zero = torch.device("cpu"), True
        model_to_device = barrier = lambda *_, **__: None
        reduce = broadcast = all_gather = lambda _, value, *__, **___: value

    with pytest.raises(ValueError, match="does not support Homemade"):
        fit(Module(), PruningCallback(keep_macs=0.5), strategy=Homemade())
