"""shrink_at_target, weight averages and torch.compile."""

import copy

import pytest
import timm.optim
import timm.utils
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from torch._dynamo.testing import CompileCounterWithBackend

import prune_kit
from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import (
    Module,
    Watch,
    fit,
    large_images,
    samples,
    share_of_macs,
    transformer,
    watch_zeros,
    zeros,
)
from tests.callbacks.test_refitting import trained
from tests.helpers import relative_error, same_state

RAMP = {"keep_macs": 0.4, "start_epoch": 1, "end_epoch": 2, "verbose": False}


@pytest.mark.parametrize("optimizer", [None, torch.optim.AdamW, torch.optim.RMSprop], ids=["SGD", "AdamW", "RMSprop"])
@pytest.mark.parametrize("averaged", [False, True])
def test_shrunk_training_goes_on_as_masked_training_does(optimizer, averaged, device):
    """A reset momentum, a stale parameter or a lost schedule would each make the two part."""

    def run(shrink):
        callbacks = [PruningCallback(**RAMP, shrink_at_target=shrink), *[EMAWeightAveraging(decay=0.8)] * averaged]
        fit(module := Module(optimizer), *callbacks, precision="64-true", accelerator=device.type)
        return module.network.eval()

    shrunk, masked, images = run(True), run(False), samples()[0].double()
    assert share_of_macs(shrunk) <= 0.4 < share_of_macs(masked)
    assert relative_error(shrunk(images), masked(images)) < 1e-6


def lookahead(weights):
    return timm.optim.Lookahead(torch.optim.Adam(weights), k=3)


def test_a_wrapped_optimizer_is_masked_and_cut_with_the_model():
    def run(shrink):
        fit(module := Module(lookahead), PruningCallback(**RAMP, shrink_at_target=shrink), watch, precision="64-true")
        return module.network.eval()(samples()[0].double())

    watch = watch_zeros()
    masked = run(False)
    assert min(watch.seen[8:]) > 0.55
    assert relative_error(run(True), masked) < 1e-6


def test_an_optimizer_with_tensors_outside_its_state_is_refused_at_the_start():
    class Slow(torch.optim.SGD):
        def __init__(self, weights):
            super().__init__(weights)
            self.slow = [weight.detach().clone() for weight in self.param_groups[0]["params"]]

    with pytest.raises(ValueError, match="Slow keeps tensors in `slow`"):
        fit(Module(Slow), PruningCallback(**RAMP, shrink_at_target=True))


class ByHand(Module):
    def __init__(self):
        super().__init__()
        self.shadow = copy.deepcopy(self.network)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        for average, weight in zip(self.shadow.parameters(), self.network.parameters()):
            average.lerp_(weight, 0.1)


class WithTimm(Module):
    def __init__(self):
        super().__init__()
        self.ema = timm.utils.ModelEmaV3(self.network, decay=0.9)

    shadow = property(lambda self: self.ema.module)

    def on_train_batch_end(self, *_):
        self.ema.update(self.network)


@pytest.mark.parametrize(("build", "epoch"), [(ByHand, 0), (ByHand, 1), (WithTimm, 1)])
def test_an_average_that_the_module_keeps_is_masked_cut_and_resumed(build, epoch):
    def run(shrink, *callbacks, **trainer):
        pruning = PruningCallback(keep_macs=0.4, end_epoch=epoch, shrink_at_target=shrink, verbose=False)
        fit(module := build().double(), pruning, *callbacks, max_epochs=3, precision="64-true", **trainer)
        return module

    masked = run(False)
    shrunk = run(True, ModelCheckpoint(".", "{epoch}", save_top_k=-1), enable_checkpointing=True)
    assert share_of_macs(shrunk.shadow) <= 0.4
    assert relative_error(*(each.shadow.eval()(samples()[0].double()) for each in (shrunk, masked))) < 1e-6
    assert same_state(run(True, ckpt_path="epoch=1.ckpt"), shrunk.state_dict())
    assert same_state(prune_kit.load(build().double(), "epoch=2.ckpt"), shrunk.state_dict())


def test_a_frozen_copy_is_no_average():
    module = Module()
    module.reference = copy.deepcopy(module.network)
    fit(module, PruningCallback(**RAMP, shrink_at_target=True), max_epochs=3)
    assert same_state(module.reference, Module().network.state_dict())
    assert share_of_macs(module.network) <= 0.4


def test_an_optimizer_that_cannot_be_sliced_is_refused_at_the_start():
    with pytest.raises(ValueError, match="LBFGS"):
        fit(Module(torch.optim.LBFGS), PruningCallback(**RAMP, shrink_at_target=True))


@pytest.mark.parametrize(
    "averaging",
    [lambda: EMAWeightAveraging(decay=0.99), lambda: StochasticWeightAveraging(0.01, 1)],
    ids=["EMA", "SWA"],
)
@pytest.mark.parametrize("first", [False, True])
def test_the_average_is_pruned_when_validated_saved_and_handed_back(averaging, first):
    module, validated = Module(), []
    pruning = PruningCallback(granularity="kernel", sparsity=0.5, start_epoch=2, end_epoch=2, verbose=False)
    watch = LambdaCallback(on_validation_batch_start=lambda *_, **__: validated.append(zeros(module)))
    trainer = fit(module, *[averaging(), pruning][:: 1 if first else -1], watch)
    trainer.save_checkpoint("last.ckpt")
    assert min(validated[8:]) >= 0.5
    assert zeros(module) >= 0.5
    assert zeros(Module.load_from_checkpoint("last.ckpt", weights_only=True)) >= 0.5


def test_swa_follows_a_shrink():
    fit(module := Module(), StochasticWeightAveraging(0.01, 1), PruningCallback(**RAMP, shrink_at_target=True))
    assert share_of_macs(module.network) <= 0.4


@pytest.mark.parametrize("shrink", [False, True])
@pytest.mark.parametrize("part", ["module", "network"])
@pytest.mark.parametrize(
    ("accelerator", "backend", "mode"),
    [("cpu", "aot_eager", None), pytest.param("cuda", "inductor", "reduce-overhead", marks=pytest.mark.gpu)],
)
def test_20_events_cost_no_recompile_and_a_shrink_costs_one(accelerator, backend, mode, part, shrink):
    torch.compiler.reset()
    module, counter = Module(), CompileCounterWithBackend(backend)
    with torch._inductor.config.patch({"triton.cudagraphs": mode is not None}):
        if part == "module":
            module = torch.compile(module, backend=counter, dynamic=False)
        else:
            module.network = torch.compile(module.network, backend=counter, dynamic=False)
        ramp = {"start_step": 2, "end_step": 21, "every_n_steps": 1, "schedule": "linear"}
        pruning = PruningCallback(keep_macs=0.4, round_to=1, shrink_at_target=shrink, **ramp)
        watch = Watch(lambda _: counter.frame_count)
        fit(module, pruning, watch, max_steps=24, limit_val_batches=0, accelerator=accelerator)
    assert pruning.pruner.state_dict()["events"] == 20
    assert set(watch.seen[1:22]) == {1}
    assert counter.frame_count == 1 + shrink
    small = pruning.pruner.shrink().eval()
    assert share_of_macs(small.network) <= 0.4
    with torch.compiler.set_stance("force_eager"):
        assert relative_error(small.network(samples()[0]), module.eval().network(samples()[0])) < 1e-5


def test_the_penalty_traces_inside_a_compiled_step():
    torch.compiler.reset()
    pruning, graphs = PruningCallback(granularity="kernel", sparsity=0.5, verbose=False), []

    class Penalised(Module):
        @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        def training_step(self, batch):
            return super().training_step(batch) + 1e-4 * pruning.penalty()

    fit(Penalised(), pruning)
    assert len(graphs) == 1
    assert "filter_l1" in graphs[0].code


class BeforeEachStep(ByHand):
    on_before_zero_grad, on_train_batch_end = ByHand.on_train_batch_end, Module.on_train_batch_end


@pytest.mark.parametrize("build", [ByHand, BeforeEachStep])
def test_an_average_is_resized_by_a_cut_at_the_first_step(build):
    module = build()
    module.network, module.shadow = transformer().network, transformer().network
    pruning = PruningCallback(keep_macs=0.6, dimensions="resolution", start_step=0, verbose=False)
    fit(module, pruning, data=large_images(), max_epochs=2, limit_val_batches=0)
    assert module.shadow.pos_embed.shape[1] == module.network.pos_embed.shape[1] < 17


def test_an_average_is_cut_when_pruning_joins_a_dense_run():
    fit(ByHand(), max_epochs=1).save_checkpoint("dense.ckpt")
    pruning = PruningCallback(keep_macs=0.4, end_epoch=1, shrink_at_target=True, verbose=False)
    fit(module := ByHand(), pruning, ckpt_path="dense.ckpt", max_epochs=2)
    assert share_of_macs(module.shadow) <= 0.4


def test_an_average_that_is_noticed_after_the_refit_starts_again_from_it():
    module = ByHand()
    module.network, module.shadow = trained().network, trained().network
    fit(module, PruningCallback(keep_macs=0.25, verbose=False), max_steps=2)
    assert relative_error(*(each.eval()(samples()[0]) for each in (module.shadow, module.network))) < 0.1
