import copy
import itertools
import json

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import prune_kit
from prune_kit.latency import probes
from prune_kit.latency.cache import TimingCache
from prune_kit.latency.model import fit_to_ops
from prune_kit.latency.variants import Variants
from prune_kit.latency.workload import BYTES, MACS, Workload
from prune_kit.model.example import Example
from prune_kit.planning import speedup as planner
from prune_kit.planning.channel_analysis import analyse
from prune_kit.planning.widths import WidthSteps
from prune_kit.runtimes.eager import Eager
from tests.latency.fakes import FakeDevice, conv1d, conv3d, mixed, mlp, transformer


def parts(build, device="cpu"):
    model, x = build()
    example = Example.of(x.to(device))
    graph = analyse(model.to(device), example, ()).graph
    variants = Variants(model.eval(), example, graph)
    return variants, Workload(variants.dense, example, graph), planner.probe_widths(graph, WidthSteps(graph, 8, 1, {}))


@pytest.mark.parametrize("build", [mixed, mlp, conv1d, conv3d, transformer])
@pytest.mark.parametrize(
    ("target", "hardware"), [(1.5, {}), (3, {"noise": 0.03}), (2, {"tile": 16, "fixed": 1e-4})], ids=str
)
def test_the_speedup_asked_for_is_delivered(build, target, hardware):
    (model, x), device = build(), FakeDevice(**hardware)
    small = prune_kit.prune(model, x, speedup=target, runtime=device)
    assert 0.97 <= device.exact(model, x) / device.exact(small, x) / target <= 1.10


def test_widths_land_on_the_hardwares_steps():
    model, x = mlp()
    small = prune_kit.prune(model, x, speedup=2, runtime=FakeDevice(tile=32))
    assert [layer.out_features % 32 for layer in small[:-1:2]] == [0, 0, 0]


def test_the_first_layer_is_not_gutted():
    model, x = mixed()
    small = prune_kit.prune(model, x, speedup=3, runtime=FakeDevice())
    assert small.stem[0].out_channels >= 48


def test_a_target_hidden_behind_launches_is_refused_with_the_reachable_one():
    model, x = mixed()
    before = copy.deepcopy(model.state_dict())
    device = FakeDevice(floor=FakeDevice().exact(model, x) / 1.255)
    with pytest.raises(ValueError, match=r"furthest reachable is speedup=1\.25.*small batch"):
        prune_kit.Pruner(model, x, speedup=2, runtime=device)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    small = prune_kit.prune(model, x, speedup=1.25, runtime=device)
    assert device.exact(small, x) * 1.25 <= device.exact(model, x) and small.stem[0].out_channels > 64


@pytest.mark.parametrize("answer", [None, 0, float("nan"), "fast"])
def test_a_timing_function_must_return_seconds(answer):
    with pytest.raises((TypeError, ValueError), match="What runtime returns"):
        prune_kit.prune(*mlp(), speedup=2, runtime=lambda *_: answer)


def test_a_ramp_ends_on_the_plan_and_reports_what_was_measured():
    (model, x), device = mixed(), FakeDevice()
    pruner = prune_kit.Pruner(model, x, speedup=2, runtime=device)
    calls, speeds = device.calls, []
    for progress in (0.3, 0.7, 1):
        pruner.step(progress)
        speeds.append(device.exact(model, x) / device.exact(pruner.shrink(), x))
    assert 1 < speeds[0] < speeds[1] < speeds[2] == pytest.approx(pruner.summary()["speedup"])
    assert device.calls == calls


def test_with_calibration():
    (model, x), device = mlp(), FakeDevice()
    data = torch.randn(2048, 32)
    plain, refitted = (prune_kit.prune(model, x, batches, speedup=2, runtime=device) for batches in (None, [data]))
    assert device.exact(model, x) / device.exact(refitted, x) >= 2
    assert (refitted(data) - model(data)).norm() < (plain(data) - model(data)).norm() / 2


@pytest.mark.parametrize("build", [mixed, conv1d, conv3d])
def test_predicted_macs_agree_with_the_flop_counter(build):
    variants, workload, widths = parts(build)
    counted = []
    for kept in (widths[0], widths[4]):
        with FlopCounterMode(display=False) as counter:
            variants.example.run(variants.narrowed(kept))
        counted.append(counter.get_total_flops() / 2)
    assert [workload.features(kept)[:, MACS.start].sum() for kept in (widths[0], widths[4])] == pytest.approx(counted)


def test_kinds_of_conv_are_costed_apart_and_norms_count():
    _, workload, widths = parts(mixed)
    assert {"dense", "pointwise", "grouped", "depthwise", "batch_norm", "relu"} <= {op.kind for op in workload.ops}
    per_mac = np.array([{"depthwise": 20e-9, "grouped": 5e-9}.get(op.kind, 1e-9) for op in workload.ops])

    def seconds(kept):
        features = workload.features(kept)
        return 1e-6 + per_mac * features[:, MACS.start] + 2e-10 * features[:, BYTES.start]

    model = fit_to_ops(workload, widths[:-1], np.array([seconds(kept) for kept in widths[:-1]]))
    np.testing.assert_allclose(model.each_op(widths[-1]), seconds(widths[-1]), rtol=0.05)


def test_each_op_is_measured_once_and_cached(device, monkeypatch, cache_folder):
    variants, workload, widths = parts(mixed, device)
    first = probes.time_ops(variants, workload, widths[:3])
    assert (first.each_op(widths[1]) > 0).all()
    (path,) = cache_folder.iterdir()
    assert json.loads(path.read_text())["setting"]["torch"] == torch.__version__
    monkeypatch.setattr(probes, "op_seconds", lambda *_: pytest.fail("measured again"))
    np.testing.assert_array_equal(probes.time_ops(variants, workload, widths[:3]).costs, first.costs)


@pytest.mark.parametrize("damage", ["", '{"seconds": {"a": 1.', "[]", '{"seconds": {"a": -1.0}}'])
def test_a_damaged_cache_counts_as_empty(damage, cache_folder):
    cache = TimingCache(torch.device("cpu"))
    cache.seconds["a"] = 1.0
    cache.save()
    assert TimingCache(torch.device("cpu")).seconds == {"a": 1.0}
    next(cache_folder.iterdir()).write_text(damage)
    assert TimingCache(torch.device("cpu")).seconds == {}


def test_wrong_op_timings_are_corrected_by_timing_the_whole_model(monkeypatch):
    (model, x), device = mixed(), FakeDevice(tile=16)
    monkeypatch.setattr(Eager, "clock", lambda _, module, *inputs: lambda: device(module, x))
    timings = np.random.default_rng(0)
    monkeypatch.setattr(probes, "op_seconds", lambda op, _: op().numel() * 1e-8 * timings.uniform(1, 2))
    small = prune_kit.prune(model, x, speedup=2)
    assert 1 <= device.exact(model, x) / device.exact(small, x) / 2 <= 1.10


def test_a_slow_spell_of_the_host_does_not_cost_channels(monkeypatch):
    (model, x), device, calls = mixed(), FakeDevice(), itertools.count()
    launches = device.exact(model, x) / 1.7

    def seconds(module):
        return max(device.exact(module, x), launches if 6 <= next(calls) < 60 else 0)  # from the first trial on

    monkeypatch.setattr(Eager, "clock", lambda _, module, *inputs: lambda: seconds(module))
    monkeypatch.setattr(probes, "op_seconds", lambda op, _: op().numel() * 1e-8)
    small = prune_kit.prune(model, x, speedup=2)
    assert 1 <= device.exact(model, x) / device.exact(small, x) / 2 <= 1.10
