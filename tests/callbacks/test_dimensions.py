"""Heads, blocks, resolution and recovery in a run."""

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, EMAWeightAveraging, ModelCheckpoint

import prune_kit
from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import Module, Segmenter, fit, large_images, trainer_with, transformer
from tests.helpers import relative_error, same_state

IMAGES = large_images().dataset.tensors[0]
HEADS = {"dimensions": "heads", "keep_macs": 0.75, "start_epoch": 1, "end_epoch": 1}
BOTH = {"dimensions": ["blocks", "resolution"], "keep_macs": 0.35}  # which neither reaches alone
TOKENS = {"dimensions": ["channels", "blocks"], "keep_macs": 0.9, "start_epoch": 1, "end_epoch": 1}  # cuts no weight


def run(options, *callbacks, module=None, save=False, **trainer):
    module, pruning = transformer() if module is None else module, PruningCallback(**{"verbose": False} | options)
    saving = [ModelCheckpoint(".", "{epoch}", save_top_k=-1)] * save
    data = {"data": large_images(), "validation": large_images(), "max_epochs": 3, "enable_checkpointing": save}
    return module, pruning, fit(module, pruning, *callbacks, *saving, **data | trainer)


def outputs(module):
    return module.eval().network(IMAGES.to(module.dtype))


def macs(module):
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        outputs(module)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "options",
    [HEADS, BOTH | {"distill": 1.0, "recover": 2}, TOKENS | {"distill": 1.0}],
    ids=["heads", "both", "tokens"],
)
def test_a_shrunk_run_with_an_average_resumes_and_loads(options):
    def shrunk(**trainer):
        return run(options | {"shrink_at_target": True}, EMAWeightAveraging(decay=0.5), **trainer)

    module, pruning, trainer = shrunk(save=True)
    assert [row["progress"] for row in pruning.history] == [0, 1, 1]
    assert pruning.state_dict()["format_version"] == 3
    assert macs(module) < 0.9 * macs(transformer())
    for epoch in (0, 1):
        assert same_state(shrunk(ckpt_path=f"epoch={epoch}.ckpt")[0], module.state_dict())
    final = outputs(module)
    assert relative_error(outputs(prune_kit.load(transformer(), "epoch=2.ckpt")), final) < 1e-6

    trainer_with(PruningCallback(**options)).test(fresh := transformer(), large_images(), "epoch=2.ckpt", verbose=False)
    assert relative_error(outputs(fresh), final) < 1e-6

    # The live module goes back to its full size for an earlier checkpoint, and forth again.
    trainer.callbacks = [pruning]
    dense = prune_kit.load(transformer(), "epoch=0.ckpt")
    for path, expected in (("epoch=0.ckpt", outputs(dense)), ("epoch=2.ckpt", final)):
        trainer.validate(module, large_images(), path, verbose=False)
        assert relative_error(outputs(module), expected) < 1e-6
        assert macs(module) == macs(prune_kit.load(transformer(), path))


@pytest.mark.parametrize("shrink", [False, True])
def test_a_segmenter_trains_on_at_a_lower_resolution_and_resumes(shrink):
    options = {"dimensions": ["resolution", "upsampling"], "keep_macs": 0.1, "shrink_at_target": shrink}
    options |= {"start_epoch": 1, "distill": 1.0}
    module, pruning, trainer = run(options, EMAWeightAveraging(decay=0.5), module=Segmenter(), save=True)
    summary, x = pruning.pruner.summary(), torch.randn(2, 3, 16, 16)
    assert summary["upsampling"]["factor"] > 1 and summary["resolution"]["kept"] != [16, 16]
    assert pruning.history[2]["metrics"]["val_loss"] < pruning.history[1]["metrics"]["val_loss"]
    resumed = run(options, EMAWeightAveraging(decay=0.5), module=Segmenter(), ckpt_path="epoch=1.ckpt")[0]
    assert same_state(resumed, module.state_dict())
    final = module.eval().network(x)
    for model in (prune_kit.load(Segmenter().network, "epoch=2.ckpt"), pruning.pruner.shrink().network):
        assert relative_error(model.eval()(x), final) < 1e-6

    trainer.callbacks = [pruning]
    trainer.validate(module, large_images(), "epoch=0.ckpt", verbose=False)
    assert torch.equal(module.eval().network(x), prune_kit.load(Segmenter(), "epoch=0.ckpt").eval().network(x))


def test_masked_shrunk_and_resumed_runs_agree(capsys):
    def exact(options, **trainer):
        return run(BOTH | options, module=transformer().double(), precision="64-true", limit_val_batches=0, **trainer)[
            0
        ]

    masked, shown = exact({"verbose": True}, save=True), capsys.readouterr().out
    assert "Removed" in shown and "resized inside the model" in shown
    assert same_state(exact({}, ckpt_path="epoch=1.ckpt"), masked.state_dict())
    assert relative_error(outputs(exact({"shrink_at_target": True})), outputs(masked)) < 1e-6


def test_a_compiled_step_sees_the_resize():
    def train(wrap):
        module = Module(width=4)
        run({"dimensions": "resolution", "keep_macs": 0.6}, module=wrap(module), max_epochs=2, limit_val_batches=0)
        return module.state_dict()

    torch.compiler.reset()
    torch.testing.assert_close(
        train(lambda module: torch.compile(module, backend="eager")), train(lambda module: module)
    )


def test_a_compiled_step_skips_the_unread_tokens():
    flops = []

    def counting(graph, _):
        def call(*inputs):
            with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
                results = graph(*inputs)
            flops.append(counter.get_total_flops())
            return results

        return call

    torch.compiler.reset()
    module = torch.compile(transformer(), backend=counting)
    run(TOKENS | {"shrink_at_target": True}, module=module, limit_val_batches=0)
    assert 0 < flops[-1] < 0.9 * flops[0]


def test_tokens_that_only_the_training_step_reads_stay():
    class Patches(Module):
        def training_step(self, batch):
            return super().training_step(batch) + self.network.forward_features(batch[0])[:, 1:].square().mean()

    module = Patches()
    module.network = transformer().network
    run(TOKENS | {"shrink_at_target": True}, module=module)
    assert module.network.forward_features(IMAGES).shape == transformer().network.forward_features(IMAGES).shape


def test_only_recover_asks_for_recovery():
    def weights(**options):
        options |= {"keep_macs": 0.3, "start_epoch": 1, "calibration_batches": 4, "verbose": False}
        fit(module := Module(width=8), PruningCallback(**options), max_epochs=2, limit_val_batches=0)
        return module

    plain = weights().state_dict()
    assert same_state(weights(recover=0), plain)
    assert not same_state(weights(recover=10), plain)


@pytest.mark.parametrize("options", [{"dimensions": "all"}, {"recover": 10}], ids=str)
def test_what_needs_calibration_is_refused_without(options):
    with pytest.raises(ValueError, match="needs calibration batches"):
        PruningCallback(keep_macs=0.5, calibration_batches=0, **options)


class FrozenPatches(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.network.patch_embed)

    def finetune_function(self, *_):
        pass


def test_a_fine_tuning_callback_resumes_after_blocks_are_removed():
    options = BOTH | {"shrink_at_target": True}
    unbroken = run(options, FrozenPatches(), save=True)[0]
    assert same_state(run(options, FrozenPatches(), ckpt_path="epoch=1.ckpt")[0], unbroken.state_dict())
