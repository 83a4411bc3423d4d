"""LightningModules as people write them, calibration and distillation."""

import csv
import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import SHAPE, Module, Network, Watch, fit, loader, samples, share_of_macs, zeros
from tests.helpers import block, macs, relative_error, same_state


class WithExample(Module):
    def __init__(self):
        super().__init__()
        self.example_input_array = torch.zeros(1, *SHAPE)

    def forward(self, images):
        return self.network(images)


class InParts(Module):
    def training_step(self, batch, batch_idx):
        features = self.network.stem(batch[0])
        loss = F.cross_entropy(self.network.head((features + self.network.body(features)).mean((2, 3))), batch[1])
        self.log("loss", loss)
        return {"loss": loss}


class OnDicts(Module):
    def training_step(self, batch):
        return super().training_step((batch["image"], batch["label"]))


@pytest.mark.parametrize("build", [WithExample, InParts, OnDicts])
@pytest.mark.parametrize("options", [{}, {"module": "network"}, {"calibration_batches": 2}], ids=str)
def test_the_callback_learns_how_the_network_is_called(build, options):
    dicts = DataLoader([{"image": image, "label": label} for image, label in zip(*samples())], 8)
    module, pruning = build(), PruningCallback(keep_macs=0.5, end_epoch=1, shrink_at_target=True, **options)
    fit(module, pruning, data=dicts if build is OnDicts else None, max_epochs=2)
    assert 0.4 < share_of_macs(module.network) <= 0.5


class Taught(Module):
    def __init__(self, frozen):
        super().__init__()
        self.teacher = Network().eval().requires_grad_(not frozen)
        self.critic = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16)).requires_grad_(False)

    def training_step(self, batch):
        with torch.no_grad():
            wanted = self.teacher(batch[0])
        return F.mse_loss(self.critic(self.network(batch[0])), self.critic(wanted))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("granularity", ["channel", "weight"])
def test_a_teacher_and_a_loss_network_are_left_alone(frozen, granularity):
    module = Taught(frozen)
    before = [
        {name: value.clone() for name, value in part.state_dict().items()} for part in (module.teacher, module.critic)
    ]
    fit(module, pruning := PruningCallback(keep_macs=0.5, granularity=granularity))
    assert same_state(module.teacher, before[0])
    assert same_state(module.critic, before[1])
    assert zeros(module.network) > 0.45
    assert same_state(pruning.pruner.shrink().teacher, before[0])


def test_a_frozen_stem_is_pruned_and_stays_frozen():
    module = Module()
    module.network.stem.requires_grad_(False)
    fit(module, PruningCallback(keep_macs=0.15, shrink_at_target=True))
    assert module.network.stem[0].out_channels < 32
    assert not module.network.stem[0].weight.requires_grad


def test_a_head_that_only_the_training_step_runs_still_trains():
    class Auxiliary(WithExample):
        def __init__(self):
            super().__init__()
            self.extra = block(32, 4)

        def training_step(self, batch):
            return super().training_step(batch) + self.extra(self.network.stem(batch[0])).mean()

    fit(module := Auxiliary(), PruningCallback(keep_macs=0.15, shrink_at_target=True))
    assert module.extra[0].in_channels == module.network.stem[0].out_channels < 32


@pytest.mark.parametrize("skips", [lambda module, index: index == 0, lambda module, _: next(module.count) < 2])
def test_skipped_steps_hide_nothing(skips):
    class Skipping(Module):
        def training_step(self, batch, batch_idx):
            return None if skips(self, batch_idx) else super().training_step(batch)

    module = Skipping()
    module.count = itertools.count()
    fit(module, PruningCallback(keep_macs=0.5, shrink_at_target=True, verbose=False), max_epochs=2)
    assert 0.4 < share_of_macs(module.network) <= 0.5


def test_a_head_that_joins_in_a_later_epoch_is_cut_with_its_input():
    class Late(Module):
        def __init__(self):
            super().__init__()
            self.extra = nn.Conv2d(32, 4, 1)

        def training_step(self, batch):
            extra = self.extra(self.network.stem(batch[0])).mean() if self.current_epoch == 2 else 0
            return super().training_step(batch) + extra

    fit(module := Late(), PruningCallback(keep_macs=0.15, shrink_at_target=True, verbose=False), max_epochs=3)
    assert module.extra.in_channels == module.network.stem[0].out_channels < 32


def test_a_dry_step_writes_to_no_logger_and_moves_no_schedule():
    class Logs(Module):
        def training_step(self, batch):
            self.logger.log_metrics({"rate": self.lr_schedulers().get_last_lr()[0] / 2})
            self.lr_schedulers().step()
            return super().training_step(batch)

    logger = CSVLogger("logs")
    trainer = fit(Logs(), PruningCallback(keep_macs=0.5, verbose=False), max_steps=2, logger=logger)
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert [float(row["rate"]) for row in rows if row["rate"]] == pytest.approx([0.025, 0.0225])
    assert trainer.global_step == 2


def test_a_resumed_run_keeps_its_plan_for_a_speedup():
    timed = []

    def seconds(model, images):
        timed.append(len(images))
        return 1e-9 * macs(model, images)

    options = {"speedup": 2, "runtime": seconds, "round_to": 1, "end_epoch": 3, "verbose": False}
    with pytest.warns(UserWarning, match="short of"):
        stop = Watch(lambda trainer: setattr(trainer, "should_stop", trainer.global_step == 7))
        fit(Module(), PruningCallback(**options), stop).save_checkpoint("last.ckpt")
    assert set(timed) == {8}
    timed.clear()
    fit(Module(), pruning := PruningCallback(**options), ckpt_path="last.ckpt")
    assert not timed
    assert 2 <= 1 / share_of_macs(pruning.pruner.shrink().network) <= 2.2


def distance_from_dense(epochs, **options):
    dense, module = Module(), Module(lambda weights: torch.optim.SGD(weights, 0.02 * (epochs > 1), 0.9))
    fit(dense, data=loader(128), max_epochs=2)
    module.load_state_dict(dense.state_dict())
    pruning = PruningCallback(keep_macs=0.2, end_epoch=0, criterion="l1", verbose=False, **options)
    fit(module, pruning, data=loader(128), max_epochs=epochs)
    assert not module.network._forward_hooks
    return relative_error(*(each.eval().network(samples(128)[0]) for each in (module, dense)))


def test_calibration_refits_on_the_training_loader():
    assert distance_from_dense(1, calibration_batches=16) < distance_from_dense(1) / 3


def test_distillation_keeps_the_outputs_near_the_dense_ones():
    assert distance_from_dense(4, distill=5.0) < distance_from_dense(4) / 1.5


@pytest.mark.parametrize("part", ["module", "network"])
def test_distillation_is_the_same_under_compile(part):
    def run(wrap, distill=1.0):
        torch.compiler.reset()
        module = Module()
        pruning = PruningCallback(keep_macs=0.5, start_epoch=1, end_epoch=1, distill=distill, verbose=False)
        if part == "network":
            module.network = wrap(module.network)
        fit(wrap(module) if part == "module" else module, pruning, max_epochs=2, limit_val_batches=0)
        return module.network.head.weight

    compiled = run(lambda part: torch.compile(part, backend="aot_eager"))
    torch.testing.assert_close(compiled, run(lambda part: part))
    assert not torch.allclose(compiled, run(lambda part: part, distill=0.0), atol=1e-3)


def test_an_untrained_teacher_does_no_harm():
    fit(module := Module(), PruningCallback(keep_macs=0.5, distill=2.0, verbose=False))
    assert module.network.head.weight.abs().max() < 2


def test_calibration_does_not_disturb_the_epoch():
    def order(**options):
        seen = []

        class Noting(Module):
            def on_train_batch_end(self, outputs, batch, batch_idx):
                seen.append(batch[0])

        torch.manual_seed(0)
        data = loader(shuffle=True, num_workers=1, persistent_workers=True)
        fit(Noting(), PruningCallback(keep_macs=0.5, end_step=2, verbose=False, **options), data=data, max_epochs=2)
        return torch.cat(seen)

    assert torch.equal(order(calibration_batches=2), order())


def test_distillation_needs_one_module_to_follow():
    with pytest.raises(ValueError, match="distill needs"):
        fit(InParts(), PruningCallback(keep_macs=0.5, distill=1.0))


@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 2}, {"precision": "bf16-mixed"}, {}], ids=str)
def test_taylor_scores_follow_the_gradients_that_the_optimizer_sees(options):
    """The reference is the definition, on the gradients that Lightning shows to its own hook."""
    total = torch.zeros(())

    class Noting(Module):
        def on_before_optimizer_step(self, optimizer):
            nonlocal total
            if self.current_epoch == 0:
                convs = [layer.weight for layer in self.modules() if isinstance(layer, nn.Conv2d)]
                squares = [(weight.detach() * weight.grad).sum((2, 3)).square() for weight in convs]
                total = total + squares[1] / sum(part.sum() for part in squares)

    module = Noting()
    pruning = PruningCallback(granularity="kernel", sparsity=0.5, criterion="taylor", start_epoch=1, end_epoch=1)
    fit(module, pruning, max_epochs=2, **options)
    assert torch.equal(module.network.body[0][0].weight.abs().sum((2, 3)) > 0, total > total.median())


class RulesOutAClass(Network):
    def forward(self, images):
        return F.pad(super().forward(images), (0, 1), value=-torch.inf)


def test_distillation_passes_over_infinite_logits():
    module = Module()
    module.network = RulesOutAClass()
    fit(module, PruningCallback(keep_macs=0.5, distill=1.0, verbose=False), max_epochs=1)
    assert module.network.head.weight.isfinite().all()


class Undifferentiable(Network):
    def forward(self, images):
        return super().forward(images).square().mean() if self.training else super().forward(images).detach()


def test_distillation_says_when_it_has_nothing_to_follow():
    class Detecting(Module):
        def training_step(self, batch):
            return self.network(batch[0])

    module, options = Detecting(), {"keep_macs": 0.5, "verbose": False}
    module.network = Undifferentiable()
    with pytest.warns(UserWarning, match="distill has no effect: no output"):
        fit(module, PruningCallback(**options, distill=1.0), max_epochs=1)

    fit(Module(), PruningCallback(**options), max_epochs=1).save_checkpoint("pruned.ckpt")
    with pytest.warns(UserWarning, match="distill has no effect: the model was pruned without it"):
        fit(Module(), PruningCallback(**options, distill=1.0), ckpt_path="pruned.ckpt", max_epochs=2)


@pytest.mark.filterwarnings("ignore:.*dataloader_iter", "ignore:Only the forward is analysed")
def test_a_step_that_takes_the_loaders_iterator():
    class Fetching(WithExample):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    fit(Fetching(), pruning := PruningCallback(keep_macs=0.5, verbose=False), max_epochs=2)
    assert share_of_macs(pruning.pruner.shrink().network) <= 0.5


def test_the_teacher_gets_the_input_as_the_student_did():
    def weights(halve):
        module = Module()
        module.network.register_forward_pre_hook(lambda _, args: halve(args[0], 2))
        fit(module, PruningCallback(keep_macs=0.5, distill=1.0, verbose=False), max_epochs=1)
        return module

    assert same_state(weights(torch.Tensor.div_), weights(torch.div).state_dict())
