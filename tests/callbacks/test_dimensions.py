"""Heads, blocks, resolution and recovery in a run."""

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

import prune_kit
from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import Module, fit, large_images, trainer_with, transformer
from tests.engine.helpers import relative_error, same_state

IMAGES = large_images().dataset.tensors[0]
HEADS = {"dimensions": "heads", "keep_macs": 0.75, "start_epoch": 1, "end_epoch": 1}
BLOCKS = {"dimensions": "blocks", "keep_macs": 0.6}
RESOLUTION = {"dimensions": "resolution", "keep_macs": 0.5}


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
    [
        HEADS,
        BLOCKS,
        RESOLUTION | {"distill": 1.0},
        {"dimensions": ["blocks", "resolution"], "keep_macs": 0.1, "recover": 4},
    ],
    ids=["heads", "blocks", "resolution", "recovered"],
)
def test_a_shrunk_run_with_an_average_resumes_and_loads(options):
    def shrunk(**trainer):
        return run(options | {"shrink_at_target": True}, EMAWeightAveraging(decay=0.5), **trainer)

    module, pruning, trainer = shrunk(save=True)
    assert [row["progress"] for row in pruning.history] == [0, 1, 1]
    assert pruning.state_dict()["format_version"] == 2
    assert macs(module) < 0.9 * macs(transformer())
    for epoch in (1,) if "recover" in options else (0, 1):
        assert same_state(shrunk(ckpt_path=f"epoch={epoch}.ckpt")[0], module.state_dict())
    final = outputs(module)
    assert relative_error(outputs(prune_kit.load(transformer(), "epoch=2.ckpt")), final) < 1e-6

    # The live module goes back to its full size for an earlier checkpoint, and forth again.
    trainer.callbacks = [pruning]
    dense = prune_kit.load(transformer(), "epoch=0.ckpt")
    for path, expected in (("epoch=0.ckpt", outputs(dense)), ("epoch=2.ckpt", final)):
        trainer.validate(module, large_images(), path, verbose=False)
        assert relative_error(outputs(module), expected) < 1e-6


@pytest.mark.parametrize("options", [BLOCKS, RESOLUTION], ids=["blocks", "resolution"])
def test_masked_shrunk_compiled_and_resumed_runs_agree(options, capsys):
    def compiled():
        module = transformer()
        module.network = torch.compile(module.network, backend="eager")
        return module

    def exact(options, module=None, **trainer):
        return run(
            options, module=(module or transformer()).double(), precision="64-true", limit_val_batches=0, **trainer
        )

    masked, _, _ = exact(options | {"verbose": True}, save=True)
    assert ("Removed" if options is BLOCKS else "resized inside the model") in capsys.readouterr().out
    assert same_state(exact(options, ckpt_path="epoch=1.ckpt")[0], masked.state_dict())
    torch.compiler.reset()
    shrunk, _, _ = exact(options | {"shrink_at_target": True}, module=compiled())
    assert relative_error(outputs(shrunk), outputs(masked)) < 1e-6


def test_a_compiled_step_sees_the_resize():
    sizes, module = [], Module()
    module.network.stem.register_forward_hook(lambda _, __, output: sizes.append(output.shape[-1]))
    torch.compiler.reset()
    run(RESOLUTION, module=torch.compile(module, backend="eager"), limit_val_batches=0)
    assert sizes[-1] < 12


def test_only_recover_asks_for_recovery():
    def weights(**options):
        options |= {"keep_macs": 0.3, "start_epoch": 1, "calibration_batches": 4, "verbose": False}
        fit(module := Module(), PruningCallback(**options), max_epochs=2)
        return module

    plain = weights().state_dict()
    assert same_state(weights(recover=0), plain)
    assert not same_state(weights(recover=20), plain)


@pytest.mark.parametrize("options", [{"dimensions": "all"}, {"recover": 10}], ids=str)
def test_what_needs_calibration_is_refused_without(options):
    with pytest.raises(ValueError, match="needs calibration batches"):
        PruningCallback(keep_macs=0.5, calibration_batches=0, **options)


def test_a_fresh_trainer_tests_a_checkpoint_without_its_blocks():
    module, _, _ = run(BLOCKS | {"shrink_at_target": True}, save=True)
    trainer_with(PruningCallback(**BLOCKS)).test(fresh := transformer(), large_images(), "epoch=2.ckpt", verbose=False)
    assert torch.equal(outputs(fresh), outputs(module))
