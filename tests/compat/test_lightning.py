"""A failure here means that Lightning or PyTorch changed something that prune_kit/compat/lightning.py relies on."""

import contextlib
import inspect

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader

import prune_kit
from prune_kit.callbacks import PruningCallback
from prune_kit.compat import lightning
from tests.callbacks.helpers import Module, Network, Watch, fit, loader, share_of_macs, trainer_with
from tests.helpers import same_state


def test_early_stopping_can_be_held():
    trainer = trainer_with(stopping := EarlyStopping("val_loss", stopping_threshold=1e9))
    with lightning.early_stopping_held(stopping, lambda: trainer.current_epoch < 2):
        trainer.fit(Module(width=4), loader(8), loader(8))
    assert trainer.current_epoch == 3


def test_early_stopping_can_be_overruled():
    trainer, heard = trainer_with(stopping := EarlyStopping("val_loss", stopping_threshold=1e9)), []
    with lightning.early_stopping_overruled(stopping, lambda stops: heard.append(stops) or len(heard) < 3):
        trainer.fit(Module(width=4), loader(8), loader(8))
    assert heard == [True] * 3
    assert trainer.current_epoch == 3


def test_a_saver_tells_whether_it_overwrites():
    assert lightning.may_overwrite(ModelCheckpoint(enable_version_counter=False))
    assert not lightning.may_overwrite(ModelCheckpoint())


def test_a_checkpoint_is_seen_before_its_weights_load(tmp_path):
    fit(Module(width=4), max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
    trainer, module, seen = trainer_with(), Module(width=4), []
    with lightning.before_loading_weights(
        trainer, lambda checkpoint: seen.append(same_state(module, checkpoint["state_dict"]))
    ):
        trainer.validate(module, loader(8), tmp_path / "a.ckpt", verbose=False)
    assert seen == [False]


def test_the_loss_and_the_step_go_through_the_strategy():
    trainer, module, entered = trainer_with(max_steps=2), Module(width=4), []
    with (
        lightning.loss_changed(trainer, lambda loss: 0 * loss),
        lightning.around(trainer, "training_step", lambda: entered.append(1) or contextlib.nullcontext()),
    ):
        trainer.fit(module, loader(16))
    assert len(entered) == 2
    assert not module.network.head.weight.grad.any()


def test_the_sharded_strategy_still_needs_its_patch():
    assert "_distributed_checkpoint_save" in inspect.getsource(ModelParallelStrategy.save_checkpoint)


def test_forward_hooks_come_first_get_keywords_and_leave():
    layer, seen = nn.Identity(), []
    layer.register_forward_pre_hook(lambda *_: ((5,), {}), with_kwargs=True)
    with lightning.forward_hooks(layer, lambda _, *call: seen.append(call), lambda *call: seen.append(call[-1])):
        layer(input=3)
    layer(4)
    assert seen == [((), {"input": 3}), 5]


@pytest.mark.parametrize("sized", [False, True])
def test_batches_that_were_read_ahead_still_come(sized):
    trained = []

    class Noting(Module):
        def training_step(self, batch):
            trained.append(int(batch))

    data = DataLoader(range(5))
    ahead = Watch(lambda trainer: [int(batch) for batch in lightning.read_ahead(trainer, 3, torch.clone)])
    trainer_with(ahead, max_epochs=1).fit(Noting(width=4), data if sized else iter(list(data)))
    assert trained == [0, 1, 2, 3, 4]
    assert ahead.seen == [[1, 2, 3], [2, 3, 4], [3, 4], [4], []]


def test_ddp_and_launcher_names():
    assert callable(torch.nn.parallel.DistributedDataParallel._remove_autograd_hooks)
    assert lightning.spawns(trainer_with(strategy="ddp_spawn"))
    assert not lightning.spawns(trainer_with(strategy="ddp"))


def test_patches_end_with_the_run_and_a_later_weights_only_checkpoint_holds_the_cut(tmp_path):
    def patched():
        return [name for owner in (trainer.strategy, stopping) for name in vars(owner) if name in dir(type(owner))]

    stopping, watch = EarlyStopping("val_loss"), Watch(lambda _: patched())
    pruning = PruningCallback(keep_macs=0.5, distill=1.0, verbose=False)
    trainer = trainer_with(pruning, stopping, watch, max_epochs=1)
    before = patched()
    trainer.fit(Module(), loader(), loader(8))
    assert len(watch.seen[-1]) > len(before)
    assert patched() == before
    trainer.save_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert share_of_macs(prune_kit.load(Network(), tmp_path / "a.ckpt")) <= 0.5


def test_attach_lets_the_strategy_run_the_datas_transfer_hooks():
    class Doubled(LightningDataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return 2 * batch

    trainer, module = Trainer(accelerator="cpu", logger=False), LightningModule()
    lightning.attach(trainer, module, Doubled())
    assert trainer.strategy.batch_to_device(torch.ones(())) == 2
