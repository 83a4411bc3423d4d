"""What each process of test_distributed.py runs. One launch serves many cases, since starting is slow."""

import gc
import os
import sys
import time
import traceback
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from prune_kit.callbacks import PruningCallback
from prune_kit.callbacks.ranks import Ranks
from prune_kit.compat.collectives import alone
from prune_kit.reporting import table
from tests.callbacks.helpers import Module, Segmenter, fit, large_images, loader, trainer_with, transformer
from tests.callbacks.test_distillation import AT_ONCE, Detector
from tests.callbacks.test_refitting import new_head
from tests.helpers import macs
from tests.tasks.models import faster_rcnn, picture_list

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


class Talks(Module):
    """Collectives before the network, within it and after it, and a layer that never runs."""

    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Linear(3, 3)
        self.network.register_forward_pre_hook(centred)

    def training_step(self, batch):
        images = self.all_gather(batch[0]).view(COUNT, *batch[0].shape)[self.trainer.strategy.broadcast(0)]
        scores = self.all_gather(self.network(images), sync_grads=True)
        return F.cross_entropy(scores.view(-1, 4), self.all_gather(batch[1]).flatten())


def centred(_, inputs):
    dist.all_reduce(mean := inputs[0].detach().mean())
    return inputs[0] - mean / COUNT


def answers():
    """With the same tensors on all ranks, collectives give what they give for one rank alone."""

    def call_all():
        one, many = torch.arange(2.0, device=DEVICE) + 1, torch.arange(2.0 * COUNT, device=DEVICE)
        dist.all_reduce(summed := one.clone())
        dist.all_reduce(largest := one.clone(), dist.ReduceOp.MAX)
        dist.all_gather(parts := [one * 0 for _ in range(COUNT)], one)
        dist.all_gather_into_tensor(flat := many * 0, one)
        dist.reduce_scatter_tensor(own := one * 0, many)
        dist.broadcast(sent := one.clone(), 0)
        dist.all_gather_object(words := [None] * COUNT, "word")
        dist.barrier()
        assert words == ["word"] * COUNT
        return summed, largest, parts, flat, own, sent

    together = call_all()
    if dist.get_rank() == COUNT - 1:
        with alone():
            torch.testing.assert_close(call_all(), together)


def patience():
    """Rank 0 works for longer than a collective may take."""
    trainer = SimpleNamespace(strategy=DDPStrategy(parallel_devices=[torch.device(DEVICE)] * COUNT), world_size=COUNT)
    trainer.strategy.cluster_environment = SimpleNamespace(local_rank=lambda: 0, global_rank=dist.get_rank)
    trainer.is_global_zero = dist.get_rank() == 0
    with ExitStack() as stack:
        dist.barrier()
        stack.callback(dist.distributed_c10d._set_pg_timeout, timedelta(minutes=5))
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
        assert Ranks(trainer, stack).on_first(lambda: time.sleep(2) or "done") == "done"


class Uneven(Module):
    """The ranks' batches differ so much that each would infer a task of its own."""

    def training_step(self, batch):
        scale = 1e3 if self.global_rank else 1e-3
        return F.cross_entropy(self.network(batch[0] * scale), batch[1])


def own_losses():
    """What each rank's distillation really uses."""
    fit(
        module := Uneven(),
        pruning := PruningCallback(**RAMP, distill=1e-3, verbose=False),
        max_epochs=3,
        accelerator=DEVICE,
        devices=COUNT,
        strategy=DDPStrategy(),
    )
    assert module.network.head.weight.isfinite().all()
    return pruning._run._distillation._objective.state_dict()


def zero_redundancy():
    return Module(
        lambda weights: ZeroRedundancyOptimizer(weights, torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=1e-3)
    ).double()


def run(module, options, path=None, folder=None, **trainer):
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    pruning = PruningCallback(**(RAMP | options))
    saving = [ModelCheckpoint(folder, "{epoch}", save_top_k=-1)] if folder else []
    trainer |= {"accelerator": DEVICE, "devices": COUNT, "enable_checkpointing": bool(folder)}
    trainer.setdefault("validation", loader(16))
    fit(module, pruning, *saving, ckpt_path=path, max_epochs=4, num_sanity_val_steps=1, **trainer)
    if isinstance(module, Talks) and dist.get_rank() == 0:
        pruning.pruner.shrink()  # on one rank alone
    weights = {
        name: value.detach() for name, value in module.state_dict().items() if name.endswith(("weight", "embed"))
    }
    return {
        "sharded": any(isinstance(value, DTensor) for value in weights.values()),
        "weights": {name: getattr(value, "full_tensor", value.clone)().cpu() for name, value in weights.items()},
        "small": pruning.pruner.shrink().cpu().state_dict(),
        "sums": {name: sums.cpu() for name, sums in pruning.filter_sums.items()},
        "timed": len(timed),
        "refitted": pruning.pruner.summary()["drift"] is not None,
    }


def ddp(options, build=Module, unused=False, **trainer):
    return run(build(), options, strategy=DDPStrategy(find_unused_parameters=unused), **trainer)


def fsdp(options, width=32, **trainer):
    strategy = ModelParallelStrategy(data_parallel_size=COUNT, tensor_parallel_size=1)
    return run(Sharded(width=width), options, strategy=strategy, **trainer)


def detector():
    """It is distilled by a second forward, and saves under a name that is taken."""
    Path("taken").mkdir(exist_ok=True)
    Path("taken/best.ckpt").write_text("earlier")
    torch.manual_seed(0)
    module, data = Detector(faster_rcnn()), DataLoader([picture_list() for _ in range(4)], None)
    callbacks = (
        PruningCallback(sparsity=0.3, distill=1.0, **AT_ONCE),
        ModelCheckpoint("taken", "best", enable_version_counter=False),
    )
    before, options = module.network.rpn.head.cls_logits.bias.clone(), {"accelerator": DEVICE, "devices": COUNT}
    trainer_with(*callbacks, max_epochs=1, enable_checkpointing=True, strategy=DDPStrategy(), **options).fit(
        module, data
    )
    assert Path("taken/best.ckpt").read_text() == "earlier" and callbacks[1].best_model_path.endswith("best-v1.ckpt")
    assert not torch.equal(module.network.rpn.head.cls_logits.bias.cpu(), before)
    return module.cpu().state_dict()


def exact():
    return Module().double()


def compiled():
    return torch.compile(Module(), backend="aot_eager")


SHRINK = {"shrink_at_target": True}
NO_SCHEDULE = {"start_epoch": None, "end_epoch": None}
AT_START = {"start_epoch": 0, "end_epoch": 0}
RESIZED = {"dimensions": ["blocks", "resolution"], "keep_macs": 0.35}
CASES = {
    "ddp": lambda: ddp({}, exact, precision="64-true"),
    "ddp, shrunk": lambda: ddp(SHRINK, exact, folder="ddp", precision="64-true"),
    "ddp, shrunk, resumed": lambda: ddp(SHRINK, exact, path="ddp/epoch=2.ckpt", precision="64-true"),
    "ddp, compiled": lambda: ddp(SHRINK, compiled),
    "ddp, default ramp": lambda: ddp(NO_SCHEDULE),
    "ddp, new head": lambda: ddp(NO_SCHEDULE, new_head),
    "ddp, new head, synced norms": lambda: ddp(NO_SCHEDULE, new_head, sync_batchnorm=True),
    "ddp, random": lambda: ddp({"criterion": "random"}),
    "ddp, taylor": lambda: ddp({"criterion": "taylor", "penalty": 1e-4}),
    "ddp, calibrated": lambda: ddp({"calibration_batches": 2, "distill": 1.0}),
    "ddp, synced norms": lambda: ddp(SHRINK, sync_batchnorm=True),
    "ddp, speedup": lambda: ddp({"keep_macs": None, "speedup": 2.5, "runtime": seconds, "round_to": 1}),
    "ddp, sharded optimizer": lambda: ddp(SHRINK, zero_redundancy, precision="64-true"),
    "ddp, collectives": lambda: ddp({"calibration_batches": 2, "penalty": 1e-4}, Talks, unused=True),
    "ddp, resized": lambda: ddp(RESIZED | SHRINK, transformer, data=large_images(), validation=large_images()),
    "ddp, upsampling": lambda: ddp({"dimensions": ["resolution", "upsampling"], "keep_macs": 0.1}, Segmenter),
    "ddp, tasks": own_losses,
    "ddp, detector": detector,
    "ddp, answers": answers,
    "ddp, patience": patience,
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
    "fsdp, blocks": lambda: fsdp({"dimensions": "all"}),
    "fsdp, shrunk": lambda: fsdp(SHRINK),
}


def run_cases(rank, strategy):
    os.environ["LOCAL_RANK"] = str(rank)
    results = {}
    for name, case in CASES.items():
        if not name.startswith(strategy) or (DEVICE == "cpu" and "synced" in name):  # SyncBatchNorm needs a GPU
            continue
        try:
            results[name] = case()
        except Exception:
            results[name] = traceback.format_exc()
    torch.save(results, Path(f"rank{dist.get_rank()}.pt"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    table._TIMING_SECONDS = 0
    gc.freeze()
    if COUNT == 1:
        run_cases(0, sys.argv[1])
    else:  # forks share the imports
        torch.multiprocessing.start_processes(run_cases, (sys.argv[1],), COUNT, start_method="fork")
