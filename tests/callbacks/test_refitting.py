"""With no options, a trained model is pruned in one refitted event, and any other on the ramp."""

import functools

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from prune_kit import engine
from prune_kit.callbacks import PruningCallback, refitting
from tests.callbacks.helpers import Module, Watch, fit, samples, share_of_macs
from tests.callbacks.test_masks import Manual
from tests.engine.helpers import relative_error, same_state

EPOCHS = 20  # of 4 batches, which affords a refit of 4 layers on 4


@pytest.fixture(autouse=True)
def small_runs_count(monkeypatch):
    monkeypatch.setattr(refitting, "FEWEST_SAMPLES", 32)


@functools.cache
def trained_weights():
    fit(module := Module(), max_epochs=10)
    return module.state_dict()


def trained(build=Module):
    module = build()
    module.load_state_dict(trained_weights())
    return module


def new_head():
    module = trained()
    module.network.head.reset_parameters()
    return module


class ReturnsDict(Module):
    def training_step(self, batch):
        return {"loss": super().training_step(batch), "count": len(batch[0])}


def events(module, *callbacks, options=None, **trainer):
    pruning = PruningCallback(keep_macs=0.25, verbose=False, **(options or {}))
    watch = Watch(lambda _: pruning.pruner.progress)
    fit(module, pruning, watch, *callbacks, **{"max_epochs": EPOCHS} | trainer)
    assert share_of_macs(pruning.pruner.shrink().network) <= 0.25
    return len(set(watch.seen) - {0})


@pytest.mark.parametrize("build", [Module, Manual, ReturnsDict])
def test_a_trained_model_gets_one_event(device, build):
    assert events(trained(build), accelerator=device.type) == 1


def test_that_event_keeps_the_output():
    def error(**options):
        module, images = trained(lambda: Module(lambda weights: torch.optim.SGD(weights, 0.0))), samples()[0]
        events(module, options=options)
        return relative_error(module.eval().network(images), trained().eval().network(images))

    assert error() < error(calibration_batches=0) / 3


@pytest.mark.parametrize(
    ("build", "options", "trainer"),
    [
        (Module, {}, {}),
        (new_head, {}, {}),
        (trained, {}, {"max_epochs": 10}),  # too short to afford it
        (trained, {"calibration_batches": 0}, {}),
        (trained, {"criterion": "l1"}, {}),
        (trained, {"end_epoch": 4}, {}),
    ],
)
def test_all_else_gets_the_ramp(build, options, trainer):
    assert events(build(), options=options, **trainer) > 2


def test_a_refit_that_fails_gives_way_to_the_ramp(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(engine, "refit", refuse)
    with pytest.warns(UserWarning, match="pruned on the ramp: OutOfMemoryError: no room"):
        assert events(trained()) > 2
    with pytest.raises(torch.OutOfMemoryError):
        events(trained(), options={"calibration_batches": 4})


@pytest.mark.parametrize("build", [Module, trained])
def test_a_resumed_run_keeps_its_choice(build):
    saving = ModelCheckpoint(".", "{step}", save_top_k=-1)
    events(unbroken := build(), saving, enable_checkpointing=True)
    for step in (4, 16):  # before the first event, and once the untrained model has learnt
        events(resumed := Module(), ckpt_path=f"step={step}.ckpt")
        assert same_state(resumed, unbroken.state_dict())
