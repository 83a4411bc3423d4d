"""DDP and FSDP2: two gloo processes on loopback, and NCCL on one GPU."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import prune_kit
from prune_kit.callbacks import PruningCallback
from tests.callbacks.helpers import Module, fit, share_of_macs
from tests.callbacks.ranks import CASES


def launch(folder, device, strategy):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
    shared["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    command = [sys.executable, "-m", "tests.callbacks.ranks", strategy, device.type]
    with subprocess.Popen(command, cwd=folder, env=shared, process_group=0) as parent:
        try:
            assert parent.wait(300) == 0
        finally:
            if parent.returncode is None:
                os.killpg(parent.pid, signal.SIGKILL)
    ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(2 if device.type == "cpu" else 1)]
    wanted = {name for name in CASES if name.startswith(strategy)}
    assert wanted - ranks[0].keys() == {name for name in wanted if device.type == "cpu" and "synced" in name}
    return ranks


def same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def check_runs(first, last):
    assert not {name: result for name, result in first.items() if isinstance(result, str)}
    for name, result in first.items():
        same(result["weights"], last[name]["weights"])
        assert result["sharded"] == name.startswith("fsdp")
        convs = torch.cat([weight.flatten() for weight in result["weights"].values() if weight.ndim == 4])
        assert convs.count_nonzero() < 0.45 * (2 * 32 + 3) * 32 * 9, name


def test_ddp(device, tmp_path):
    ranks = launch(tmp_path, device, "ddp")
    first, last = ranks[0], ranks[-1]
    assert [rank.pop(name) for rank in ranks for name in ("ddp, answers", "ddp, patience")] == [None] * 2 * len(ranks)
    tasks, detectors = ([rank.pop(name) for rank in ranks] for name in ("ddp, tasks", "ddp, detector"))
    assert isinstance(detectors[0], dict), detectors[0]
    assert isinstance(tasks[0], dict) and repr(tasks[0]) == repr(tasks[-1])
    same(detectors[0], detectors[-1])
    check_runs(first, last)

    torch.testing.assert_close(first["ddp, shrunk"]["small"], first["ddp"]["small"])
    torch.testing.assert_close(first["ddp, sharded optimizer"]["small"], first["ddp"]["small"])
    assert all(result["refitted"] for name, result in first.items() if "new head" in name)
    assert not first["ddp, default ramp"]["refitted"]
    assert first["ddp, resized"]["weights"]["network.pos_embed"].shape[1] < 17
    assert b"LimitUpsampling" in bytes(first["ddp, upsampling"]["small"]["network._prune_kit_record"].tolist())
    if device.type == "cpu":  # cuDNN's gradients are not the same to the bit
        same(first["ddp, shrunk, resumed"]["weights"], first["ddp, shrunk"]["weights"])
        assert first["ddp, speedup"]["timed"] > last["ddp, speedup"]["timed"] == 0


def test_fsdp(device, tmp_path):
    ranks = launch(tmp_path, device, "fsdp")
    first, last = ranks[0], ranks[-1]
    assert "shrink_at_target can't be used with ModelParallelStrategy" in first.pop("fsdp, shrunk")
    assert "dimensions=['blocks', 'resolution', 'upsampling'] can't be used with" in first.pop("fsdp, blocks")
    check_runs(first, last)
    if device.type == "cpu":
        same(first["fsdp, resumed"]["weights"], first["fsdp"]["weights"])

    for granularity in ("channel", "kernel", "weight"):
        alone = Module(width=31).network
        options = {"keep_macs": 0.4, "granularity": granularity, "criterion": "l1"}
        prune_kit.Pruner(alone, torch.randn(1, 3, 6, 6), **options).step(1.0)
        sharded = first[f"fsdp, {granularity} at the start"]["weights"]
        for name in ("stem.0.weight", "body.0.0.weight", "body.1.0.weight"):
            same(sharded[f"network.{name}"] == 0, alone.get_parameter(name) == 0)

    small = prune_kit.load(Module(), folder := tmp_path / "fsdp/epoch=3.ckpt")
    same(small.network.head.weight, first["fsdp"]["small"]["network.head.weight"])
    assert share_of_macs(small.network) <= 0.4
    (folder / ".metadata").write_bytes(pickle.dumps(Module))
    with pytest.raises(ValueError, match="holds a Python object"):
        prune_kit.load(Module(), folder)


@pytest.mark.parametrize("options", [{"shrink_at_target": True}, {"dimensions": "all"}], ids=str)
def test_shrinking_is_refused_where_the_weights_return_to_the_parent(options):
    with pytest.raises(Exception, match=r"(shrink_at_target|'resolution') can't be used with ddp_spawn"):
        fit(Module(), PruningCallback(keep_macs=0.5, **options), strategy="ddp_spawn")
