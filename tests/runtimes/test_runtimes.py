import itertools
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

import prune_kit
from prune_kit import Runtime
from prune_kit.callbacks import PruningCallback
from prune_kit.model.example import Example
from prune_kit.reporting.table import measure
from prune_kit.runtimes.onnx_runtime import OnnxRuntime
from prune_kit.runtimes.timing import clock_of, compare
from tests.helpers import parameters, small_cnn
from tests.latency.fakes import mlp


class Spy:
    """A timing function that notes the settings under which it is asked."""

    def __init__(self):
        self.seen = set()

    def __call__(self, model, inputs):
        model(inputs)
        self.seen.add((len(inputs), inputs.dtype, next(model.parameters()).dtype, torch.get_num_threads()))
        return 1e-9 * parameters(model)


@pytest.mark.parametrize("name", ["eager", "compile", "onnxruntime"])
def test_each_runtime_runs_the_model_that_it_times(name):
    model, x = mlp()
    backend = Runtime(name).backend(model)
    with backend.running(), torch.compiler.set_stance("default", force_backend="eager"):
        output = backend.build(backend.placed(model), (x,), {})()
        torch.testing.assert_close(torch.as_tensor(output[0] if isinstance(output, list) else output), model(x))


def test_the_runtime_need_not_be_how_the_model_trains(tmp_path):
    (model, x), spy, threads = mlp(), Spy(), torch.get_num_threads()
    runtime = Runtime(spy, dtype=torch.bfloat16, batch_size=5, threads=threads + 1)
    pruner = prune_kit.Pruner(model, x, speedup=2, runtime=runtime)
    pruner.step(1.0)
    assert spy.seen == {(5, torch.bfloat16, torch.bfloat16, threads + 1)} and torch.get_num_threads() == threads
    assert (
        pruner.shrink()[0].weight.dtype == torch.float32 and 2 <= parameters(model) / parameters(pruner.shrink()) < 2.2
    )

    torch.save(pruner.state_dict(), tmp_path / "state.pt")
    saved = torch.load(tmp_path / "state.pt", weights_only=True)["options"]["runtime"]
    assert (saved["dtype"], saved["batch_size"]) == ("bfloat16", 5) and saved["int8"] is False


def test_the_callback_times_its_cut_and_its_table_in_the_runtime(tmp_path, capsys):
    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    spy = Spy()
    callback = PruningCallback(speedup=2, runtime=Runtime(spy, dtype="bfloat16", batch_size=1), module="net")
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(accelerator="cpu", max_epochs=2, callbacks=[callback], **quiet)
    trainer.fit(Module(), DataLoader(torch.randn(32, 4), 8))
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    torch.load(tmp_path / "run.ckpt", weights_only=True)
    assert {seen[:3] for seen in spy.seen} == {(1, torch.bfloat16, torch.bfloat16)}
    assert "your own function, bfloat16, input 1×4" in capsys.readouterr().out


def test_ops_are_timed_at_the_runtimes_batch_in_the_examples_layout(monkeypatch):
    model, x = small_cnn(16).eval(), torch.randn(3, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    sized = Runtime("eager", batch_size=4).backend(model).sized(Example((x,))).args[0]
    assert torch.equal(sized, x[[0, 1, 2, 0]]) and sized.is_contiguous(memory_format=torch.channels_last)

    batches = set()
    monkeypatch.setattr("prune_kit.latency.probes.op_seconds", lambda op, _: batches.add(len(op())) or 1e-6)
    monkeypatch.setattr("prune_kit.runtimes.eager.Eager.clock", lambda _, one, *inputs: lambda: parameters(one) * 1e-9)
    prune_kit.Pruner(model, x, speedup=1.5, runtime=Runtime("eager", batch_size=1, dtype="bfloat16"))
    assert batches == {1}


def test_the_table_compares_the_two_models_in_the_runtime():
    dense, pruned = nn.Linear(4, 8), nn.Linear(4, 2)
    before, after = measure(dense, pruned, Example((torch.ones(2, 4),)), Spy())
    assert (before["latency"], after["latency"]) == pytest.approx((40e-9, 10e-9))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("tensorrt", {}, "must be one of 'eager'"),
        ("eager", {"int8": True}, "int8 needs the runtime 'onnxruntime'"),
        ("onnxruntime", {"int8": "yes"}, "True or False"),
        ("onnxruntime", {"device": "cuda"}, "runs on the CPU"),
        ("onnxruntime", {"dtype": torch.int8}, "set int8=True"),
        ("eager", {"device": "gpu"}, "such as 'cpu'"),
        ("eager", {"batch_size": 0}, "batch_size must be a whole number"),
        ("eager", {"threads": 1.5}, "threads must be a whole number"),
    ],
)
def test_bad_settings(name, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PruningCallback(speedup=2, runtime={"name": name, **settings})


def test_a_missing_device_is_named():
    with pytest.raises(ValueError, match="device 'cuda:99' can't be used"):
        prune_kit.prune(*mlp(), speedup=2, runtime=Runtime("eager", device="cuda:99"))


def test_cuda_graphs_need_a_gpu():
    with pytest.raises(ValueError, match="needs a model on a CUDA device, and this one is on cpu"):
        prune_kit.prune(*mlp(), speedup=2, runtime="cuda_graph")


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_replays_the_forward_and_one_that_waits_is_refused():
    model, x = (part.cuda() for part in mlp())
    replay = Runtime("cuda_graph").backend(model).build(model, (x,), {})
    x.normal_()
    torch.testing.assert_close(replay(), model(x))
    model.register_forward_hook(lambda _, __, output: output / float(output.norm()))
    with pytest.raises(ValueError, match="never waits for the GPU"):
        prune_kit.prune(model, x, speedup=2, runtime="cuda_graph")
    assert model(torch.randn_like(x)).isfinite().all()


@pytest.mark.gpu
def test_a_model_on_the_cpu_can_be_timed_as_a_cuda_graph():
    (model, x), small, captured = mlp(), nn.Linear(32, 8), set()

    def record(module, args):
        if torch.cuda.is_current_stream_capturing():
            captured.add((type(module), args[0].device.type, args[0].dtype, len(args[0])))

    runtime = Runtime("cuda_graph", device="cuda", dtype="bfloat16", batch_size=4096)
    with nn.modules.module.register_module_forward_pre_hook(record):
        before, after = measure(model, small, Example((x,)), runtime)
    assert {kind for kind, *_ in captured} >= {type(model), type(small)}
    assert {tuple(setting) for _, *setting in captured} == {("cuda", torch.bfloat16, 4096)}
    assert min(before["latency"], after["latency"]) > 0 and model[0].weight.device.type == "cpu"


class Breaking(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(4, width), nn.Linear(width, 2)

    def forward(self, values):
        values = self.first(values)
        if not values.isfinite().all():  # a graph break
            raise ValueError
        return self.second(values)


@torch._dynamo.config.patch(recompile_limit=2)  # monkeypatch would delete the setting as it ends
def test_timing_under_compile_leaves_the_users_compile_as_it_was(monkeypatch):
    graphs, x = [], torch.randn(2, 4)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda one, _: graphs.append(one) or one))

    def users_graphs():
        graphs.clear()
        torch.compile(Breaking(5))(x)
        return [graph.code for graph in graphs]

    wanted, backend = users_graphs(), Runtime("compile").backend(Breaking(5))
    torch.compiler.reset()
    with backend.running():
        clocks = [backend.clock(Breaking(width), (x,), {}) for width in (8, 9, 10)]
    with backend.running():
        for count in (True, False):  # a model that is timed later is compiled again, once
            graphs.clear()
            assert min(clock() for clock in clocks) > 0 and bool(graphs) == count
    assert users_graphs() == wanted


def test_the_planner_times_int8_files_on_the_runtimes_threads(monkeypatch):
    model, x = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Conv1d(4, 2, 1)), torch.randn(2, 2, 8)
    sessions, session = [], OnnxRuntime.session
    monkeypatch.setattr(OnnxRuntime, "session", lambda *args: sessions.append(session(*args)) or sessions[-1])
    backend = Runtime("onnxruntime", int8=True, threads=3).backend(model)
    with backend.running():
        (output,) = backend.build(backend.placed(model), (x,), {})()
        assert 1e-5 < (torch.from_numpy(output) - model(x)).abs().max() < 0.05
    assert sessions[-1]._session.get_session_options().intra_op_num_threads == 3


def test_a_burst_of_other_work_is_not_taken_for_a_speedup():
    dense = itertools.chain([5.4, 6.0], itertools.repeat(1.0))
    assert compare(dense.__next__, lambda: 1.0, precise=lambda _: False).speedup == 1


@pytest.mark.parametrize("dimensions", [["channels"], ["channels", "blocks"]])
def test_a_quick_cut_waits_less_for_noisy_timings_to_settle(dimensions):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 4)), torch.randn(64, 8)

    def timings(effort):
        calls, noise = itertools.count(), itertools.cycle([1.0, 1.0, 1.0, 1.1, 1.0, 1.0, 1.0, 0.9])

        def seconds(model, _):
            next(calls)
            return next(noise) * 1e-6 * model[0].out_features

        options = {"dimensions": dimensions, "runtime": seconds, "effort": effort, "recover": 0, "verbose": False}
        assert 2 <= 256 / prune_kit.prune(model, x, [x], speedup=2, **options)[0].out_features < 2.3
        return next(calls)

    assert timings("quick") < timings("normal") - 100


def test_a_stall_of_a_shared_core_is_not_taken_for_a_short_calls_time(monkeypatch):
    times = itertools.cycle([0.026, 0.002])
    monkeypatch.setattr("prune_kit.runtimes.timing.wall_seconds", lambda *_: next(times))
    assert clock_of(lambda: None, torch.device("cpu"))() == 0.002
