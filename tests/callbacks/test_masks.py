"""The model stays ordinary, and pruned weights stay zero, however it is trained."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.nn.utils import prune

import prune_kit
from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import Module, Watch, conv_weights, fit, samples, share_of_macs, watch_zeros, zeros
from tests.helpers import relative_error, same_state

AT_ONCE = {"granularity": "kernel", "sparsity": 0.5, "start_epoch": 1, "end_epoch": 1, "verbose": False}


def test_one_line_meets_the_budget_and_leaves_an_ordinary_model(device, capsys):
    module, pruning = Module(), PruningCallback(keep_macs=0.5)
    parameters, keys = list(module.parameters()), list(module.state_dict())
    fit(module, pruning, accelerator=device.type)
    assert list(module.state_dict()) == keys
    assert all(now is before for now, before in zip(module.parameters(), parameters))
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
    assert same_state(copy.deepcopy(module), module.state_dict())
    small, images = pruning.pruner.shrink().eval(), samples()[0]
    assert type(small) is Module
    assert 0.4 < share_of_macs(small.network) <= 0.5
    assert relative_error(small.network(images), module.eval().network(images)) < 1e-5
    assert "MACs" in capsys.readouterr().out


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            loss = F.cross_entropy(self.network(batch[0]), batch[1])
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

    def configure_optimizers(self):
        rest = [*self.network.body.parameters(), *self.network.head.parameters()]
        return torch.optim.Adam(self.network.stem.parameters()), torch.optim.SGD(rest, 0.05, 0.9)


def fused_adam(weights):
    return torch.optim.AdamW(weights, fused=True)


GPU = {"accelerator": "cuda"}


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (Module, {}),
        (Module, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}),
        (Module, {"precision": "bf16-mixed"}),
        (Module, {"precision": "bf16-true"}),
        (Manual, {}),
        (lambda: Module(fused_adam), {}),
        (lambda: Module(lambda weights: torch.optim.LBFGS(weights, 0.1, max_iter=3)), {}),
        *(
            pytest.param(build, GPU | {"precision": precision}, marks=pytest.mark.gpu)
            for precision in ("16-mixed", "bf16-mixed", "bf16-true")
            for build in (Module, lambda: Module(fused_adam))
        ),
    ],
)
def test_pruned_weights_are_zero_at_every_forward(build, options):
    module, seen = build(), []

    def record(network, _):
        if network is module.network and module.current_epoch:
            seen.append(zeros(network))

    module.network.register_forward_pre_hook(record)
    fit(module, PruningCallback(**AT_ONCE), max_epochs=3, **options)
    assert len(seen) >= 8
    assert min(seen) >= 0.5


class ClipsByHand(Manual):
    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(F.cross_entropy(self.network(batch[0]), batch[1]))
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, 0.9)


@pytest.mark.parametrize("granularity", ["channel", "kernel", "weight"])
@pytest.mark.parametrize(("build", "options"), [(Module, {"gradient_clip_val": 0.1}), (ClipsByHand, {})])
def test_clipping_counts_only_the_weights_that_stay(device, granularity, build, options):
    target = {"granularity": granularity, "sparsity": 0.8, "scope": "layer"}
    ours, reference = build().double(), build().double()
    prune_kit.Pruner(reference.network, samples()[0], **target).step(1.0)
    layers = [layer for layer in reference.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    for layer in layers:
        prune.custom_from_mask(layer, "weight", layer.weight != 0)
    options = options | {"max_epochs": 1, "precision": "64-true", "accelerator": device.type}
    fit(reference, **options)
    fit(ours, PruningCallback(**target, start_epoch=0, end_epoch=0, verbose=False), **options)
    for layer in layers:
        prune.remove(layer, "weight")
    torch.testing.assert_close(ours.state_dict(), reference.state_dict())


def test_one_optimizers_step_leaves_the_graph_of_anothers_weights_valid(device):
    class Adversarial(Manual):
        def training_step(self, batch):
            (first, second), features = self.optimizers(), self.network.stem(batch[0])
            self.manual_backward(self.network.body(features.detach()).square().mean())
            second.step()
            self.manual_backward(-self.network.body(features).square().mean())
            first.step()
            self.zero_grad()

    fit(module := Adversarial(), PruningCallback(**AT_ONCE), max_epochs=2, accelerator=device.type)
    assert zeros(module) == pytest.approx(0.5, abs=0.01)


def test_layers_that_join_the_optimizer_later_stay_pruned():
    module = Module(lambda _: torch.optim.SGD(module.network.head.parameters(), 0.05))
    module.network.stem.requires_grad_(False)
    module.lr_scheduler_step = lambda *_: None  # its list of rates knows only the first group
    body = {"params": module.network.body.parameters()}
    unfreeze = Watch(lambda trainer: trainer.global_step == 5 and trainer.optimizers[0].add_param_group(body))
    fit(module, PruningCallback(**AT_ONCE), unfreeze, max_epochs=2)
    assert not torch.equal(conv_weights(module)[1].abs().max(), conv_weights(Module())[1].abs().max())
    assert zeros(module) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("criterion", ["l1", "taylor"])
def test_steps_that_the_scaler_skips(device, criterion):
    from lightning.pytorch.plugins import MixedPrecision

    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**22)
    module, pruning = Module(), PruningCallback(**AT_ONCE, criterion=criterion)
    fit(module, pruning, plugins=[MixedPrecision("16-mixed", device.type, scaler)], accelerator=device.type)
    assert scaler.get_scale() < 2.0**22
    assert zeros(module) == pytest.approx(0.5, abs=0.01)
    assert all(weight.isfinite().all() for weight in module.parameters())


def test_the_sums_are_those_of_each_epochs_start():
    module, pruning = Module(), PruningCallback(keep_macs=0.5, start_epoch=3, end_epoch=3, verbose=False)
    watch = Watch(lambda _: (pruning.filter_sums["network.stem.0"], conv_weights(module)[0].abs().sum((2, 3))))
    fit(module, pruning, watch)
    assert {"network.stem.0", "network.body.0.0", "network.body.1.0"} <= set(pruning.filter_sums)
    for epoch in (0, 1, 2, 4):
        torch.testing.assert_close(*watch.seen[4 * epoch])


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_sparsity_is_logged(kind):
    trainer = fit(Module(), PruningCallback(**AT_ONCE), logger=kind("logs"), max_epochs=2, log_every_n_steps=1)
    assert trainer.logged_metrics["pruning/sparsity"] == pytest.approx(0.5)
    if kind is TensorBoardLogger:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        tags = EventAccumulator(trainer.log_dir).Reload().Tags()
        assert "pruning/sparsity" in tags["scalars"]
        assert "pruning/widths" in tags["images"]


def test_before_its_first_event_the_callback_changes_nothing():
    def run(*callbacks):
        module = Module()
        module.network.body.append(nn.Dropout())
        torch.manual_seed(0)
        fit(module, *callbacks, max_epochs=2)
        return module.state_dict(), torch.get_rng_state(), [part.training for part in module.modules()]

    torch.testing.assert_close(run(PruningCallback(keep_macs=1.0)), run(), rtol=0, atol=0)


def test_global_weight_masks_are_those_of_torchs_own_pruning():
    module, reference = Module(), Module()
    fit(module, PruningCallback(granularity="weight", sparsity=0.7, end_epoch=0, verbose=False), max_epochs=1)
    layers = [layer for layer in reference.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    prune.global_unstructured([(layer, "weight") for layer in layers], prune.L1Unstructured, amount=0.7)
    ours = [layer.weight != 0 for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    assert all(torch.equal(mask, layer.weight_mask.bool()) for mask, layer in zip(ours, layers, strict=True))


def test_two_of_four():
    module, pruning = Module(), PruningCallback(granularity="2:4", verbose=False)
    fit(module, pruning)
    for weight in conv_weights(module)[1:]:
        assert ((weight.movedim(1, -1).reshape(-1, 4) == 0).sum(1) == 2).all()
    assert "no multiple of 4" in pruning.pruner.protected["network.stem.0"]


@pytest.mark.parametrize("epoch", [0, 1])
def test_every_rewind_restores_the_same_values(epoch):
    module = Module()
    options = {"granularity": "weight", "sparsity": 0.8, "start_epoch": 2, "end_epoch": 4, "verbose": False}
    watch = Watch(lambda _: conv_weights(module)[1].clone())
    fit(module, PruningCallback(**options, rewind_epoch=epoch), watch)
    for rewound in watch.seen[8::4]:
        assert (rewound == 0).any()
        assert torch.equal(rewound, watch.seen[4 * epoch] * (rewound != 0))


def test_the_penalty_shrinks_kernels_until_the_target():
    def size(**options):
        fit(module := Module(), PruningCallback(granularity="kernel", sparsity=0.1, verbose=False, **options))
        return sum(weight.abs().sum() for weight in conv_weights(module))

    assert size(penalty=0.01, end_epoch=4) < 0.8 * size(end_epoch=4)
    assert size(penalty=0.01, end_epoch=0) == size(end_epoch=0)


def test_a_second_fit_keeps_the_masks_and_no_more_memory():
    def held():
        gc.collect()
        return sum(value.nbytes for value in gc.get_objects() if type(value) is torch.Tensor)

    module, pruning, sizes = Module(), PruningCallback(**AT_ONCE), []
    for _ in range(4):
        fit(module, pruning, watch := watch_zeros(), max_epochs=2)
        sizes.append(held())
    assert min(watch.seen) >= 0.5
    assert sizes[3] <= sizes[1]


def test_memory_is_flat_over_100_events():
    def held(trainer):
        if trainer.global_step in (10, 100):
            gc.collect()
            return sum(value.nbytes for value in gc.get_objects() if type(value) is torch.Tensor)
        return None

    pruning = PruningCallback(granularity="weight", sparsity=0.9, start_step=0, end_step=100, every_n_steps=1)
    fit(Module(width=8), pruning, watch := Watch(held), max_steps=101, limit_val_batches=0)
    assert pruning.pruner.state_dict()["events"] == 101
    assert watch.seen[100] <= watch.seen[10] + 1000


def test_nan_weights_are_named():
    module = Module()
    poison = Watch(lambda trainer: trainer.global_step == 3 and module.network.stem[0].weight.data.fill_(torch.nan))
    with pytest.raises(ValueError, match=r"'network\.stem\.0' has NaN"):
        fit(module, PruningCallback(**AT_ONCE), poison)


def test_the_report_takes_the_callback(tmp_path):
    fit(Module(), pruning := PruningCallback(keep_macs=0.5, verbose=False))
    prune_kit.report(pruning, "run.html")
    assert "Metrics by epoch" in (tmp_path / "run.html").read_text(encoding="utf-8")
