"""Why the patch of ModelParallelStrategy outlasts the run."""

import os

import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy

import prune_kit
from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import Network, fit, share_of_macs
from tests.callbacks.ranks import Sharded


def test_weights_saved_after_the_fit_hold_the_cut_only_through_the_patch(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1)

    def share_saved(name):
        trainer.save_checkpoint(tmp_path / name, weights_only=True)
        return share_of_macs(prune_kit.load(Network(), tmp_path / name))

    try:
        trainer = fit(Sharded(), PruningCallback(keep_macs=0.5, verbose=False), strategy=strategy, max_epochs=1)
        assert share_saved("patched.ckpt") <= 0.5
        del strategy.save_checkpoint
        assert share_saved("plain.ckpt") == 1
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
