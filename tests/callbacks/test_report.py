"""The table at the end of a run never makes a loss look like a gain."""

import re

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from prune_kit.callbacks import PruningCallback
from prune_kit.reporting.text import count
from tests.callbacks.helpers import SHAPE, Module, Network, fit, loader, trainer_with
from tests.callbacks.test_refitting import trained
from tests.helpers import macs, same_state


def rows(text):
    return {label: rest for label, *rest in (re.split(r"  +", line) for line in text.splitlines())}


def test_the_metric_is_shown_around_the_cut_and_no_change_is_claimed(capsys):
    seen = []
    note = LambdaCallback(on_validation_end=lambda trainer, _: seen.append(trainer.callback_metrics["val_loss"]))
    fit(Module(), PruningCallback(keep_macs=0.5, start_epoch=2, end_epoch=3), note)
    shown = rows(text := capsys.readouterr().out)
    for label, epoch in (("Before the cut", 1), ("After the cut", 3), ("At the end", 4)):
        assert shown[label] == [str(epoch), f"{seen[epoch]:.4f}"]
    assert not re.search(r"[+-]\d\.\d{4}", text)
    assert "keep_macs=1" in text


@pytest.mark.parametrize(("build", "name"), [(trained, "val_loss"), (trained, "val_nll"), (Module, "val_loss")])
def test_a_change_is_shown_against_a_model_that_came_trained(build, name, capsys):
    class Named(Module):
        def validation_step(self, batch):
            self.log(name, self.training_step(batch))

    module = trained(Named) if build is trained else Named()
    module.make_optimizer = lambda weights: torch.optim.SGD(weights, 0.0)
    trainer = trainer_with(PruningCallback(keep_macs=0.1, criterion="l1"), max_epochs=1)
    before = trainer.validate(module, loader(), verbose=False)[0][name]
    trainer.fit(module, loader(), loader())
    change = float(trainer.callback_metrics[name]) - before
    assert (f"{change:+.4f}" in capsys.readouterr().out) == (build is trained)


def test_macs_are_for_one_sample(capsys):
    module = Module()
    module.forward, module.example_input_array = module.network.forward, torch.randn(4, *SHAPE)
    fit(module, PruningCallback(keep_macs=0.5), max_epochs=1)
    assert rows(capsys.readouterr().out)["MACs"][0] == count(macs(Network(), torch.randn(1, *SHAPE)))


def test_the_control_run_cuts_nothing_and_says_so(capsys):
    fit(control := trained(), PruningCallback(keep_macs=1), max_epochs=1)
    assert "Nothing was cut. val_loss is" in capsys.readouterr().out
    fit(dense := trained(), max_epochs=1)
    assert same_state(control, dense.state_dict())


def test_a_score_from_the_ramp_is_not_shown_as_the_last(capsys):
    trainer = trainer_with(PruningCallback(keep_macs=0.1, start_epoch=0, end_epoch=4), check_val_every_n_epoch=3)
    trainer.validate(module := trained(), loader(), verbose=False)
    trainer.fit(module, loader(), loader())
    text = capsys.readouterr().out
    assert "not validated after the last cut" in text and "At the end" not in text


def test_a_second_fit_is_not_compared_with_the_start_of_the_first(capsys):
    module, pruning = trained(), PruningCallback(keep_macs=0.5)
    trainer_with(pruning).validate(module, loader(), verbose=False)
    for is_first in (True, False):
        fit(module, pruning, max_epochs=1)
        assert ("Before this run" in capsys.readouterr().out) == is_first
