"""What each process of test_distributed.py runs. One launch serves all cases, since starting takes longest."""

import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import Module, fit
from tests.engine.helpers import macs

DEVICE, COUNT = ("cuda", 1) if "cuda" in sys.argv else ("cpu", 2)
RAMP = {"keep_macs": 0.4, "start_epoch": 1, "end_epoch": 2}
timed = []


class Sharded(Module):
    def configure_model(self):
        if not hasattr(self.network, "reshard"):
            for part in (*self.network.body, self.network):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


def seconds(model, images):
    timed.append(1)
    return 1e-9 * macs(model, images)


def run(module, options, path=None, folder=None, **trainer):
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    pruning = PruningCallback(**(RAMP | options))
    saving = [ModelCheckpoint(folder, "{epoch}", save_top_k=-1)] if folder else []
    trainer |= {"accelerator": DEVICE, "devices": COUNT, "enable_checkpointing": bool(folder)}
    fit(module, pruning, *saving, ckpt_path=path, max_epochs=4, num_sanity_val_steps=1, **trainer)
    weights = {name: value.detach() for name, value in module.state_dict().items() if name.endswith("weight")}
    return {
        "sharded": any(isinstance(value, DTensor) for value in weights.values()),
        "weights": {name: getattr(value, "full_tensor", value.clone)().cpu() for name, value in weights.items()},
        "small": pruning.pruner.shrink().cpu().state_dict(),
        "sums": {name: sums.cpu() for name, sums in pruning.filter_sums.items()},
        "timed": len(timed),
    }


def ddp(options, build=Module, **trainer):
    return run(build(), options, strategy=DDPStrategy(), **trainer)


def fsdp(options, width=32, **trainer):
    strategy = ModelParallelStrategy(data_parallel_size=COUNT, tensor_parallel_size=1)
    return run(Sharded(width=width), options, strategy=strategy, **trainer)


def exact():
    return Module().double()


def compiled():
    return torch.compile(Module(), backend="aot_eager")


SHRINK = {"shrink_at_target": True}
AT_START = {"start_epoch": 0, "end_epoch": 0}
CASES = {
    "ddp": lambda: ddp({}, exact, precision="64-true"),
    "ddp, shrunk": lambda: ddp(SHRINK, exact, folder="ddp", precision="64-true"),
    "ddp, shrunk, resumed": lambda: ddp(SHRINK, exact, path="ddp/epoch=2.ckpt", precision="64-true"),
    "ddp, compiled": lambda: ddp(SHRINK, compiled),
    "ddp, default ramp": lambda: ddp({"start_epoch": None, "end_epoch": None}),
    "ddp, random": lambda: ddp({"criterion": "random"}),
    "ddp, taylor": lambda: ddp({"criterion": "taylor", "penalty": 1e-4}),
    "ddp, calibrated": lambda: ddp({"calibration_batches": 2, "distill": 1.0}),
    "ddp, synced norms": lambda: ddp(SHRINK, sync_batchnorm=True),
    "ddp, speedup": lambda: ddp({"keep_macs": None, "speedup": 2.5, "runtime": seconds, "round_to": 1}),
    "fsdp": lambda: fsdp({}, folder="fsdp"),
    "fsdp, resumed": lambda: fsdp({}, path="fsdp/epoch=1.ckpt"),
    "fsdp, taylor": lambda: fsdp({"criterion": "taylor"}),
    "fsdp, fpgm": lambda: fsdp({"criterion": "fpgm"}),
    "fsdp, clipped": lambda: fsdp({"granularity": "kernel"}, gradient_clip_val=0.1, gradient_clip_algorithm="value"),
    "fsdp, rewound": lambda: fsdp({"granularity": "kernel", "rewind_epoch": 0}),
    # An odd width leaves the ranks with unequal shards.
    **{
        f"fsdp, {granularity} at the start": lambda granularity=granularity: fsdp(
            AT_START | {"granularity": granularity, "criterion": "l1"}, width=31
        )
        for granularity in ("channel", "kernel", "weight")
    },
    "fsdp, shrunk": lambda: fsdp(SHRINK),
}

if __name__ == "__main__":
    results = {}
    for name, case in CASES.items():
        if DEVICE == "cpu" and "synced" in name:  # PyTorch's SyncBatchNorm needs a GPU
            continue
        try:
            results[name] = case()
        except Exception:
            results[name] = traceback.format_exc()
    torch.save(results, Path(f"rank{dist.get_rank()}.pt"))
    dist.barrier()
    dist.destroy_process_group()
