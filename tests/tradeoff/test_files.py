import gc
import json
import os

import onnxruntime
import pytest
import torch
from torch import nn

from prune_kit import Runtime, search
from prune_kit.exporting import files
from prune_kit.runtimes.onnx_runtime import OnnxRuntime
from prune_kit.tradeoff.page import search_page
from tests.helpers import parameters
from tests.latency.conftest import cache_folder  # noqa: F401

X = torch.randn(64, 3, 4, 4, generator=torch.Generator().manual_seed(0))
INT8 = Runtime("onnxruntime", int8=True, threads=1)


@pytest.fixture(autouse=True)
def steady_clocks(monkeypatch, tmp_path):
    """The planner's time goes by the parameters, and a file's by its size."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("prune_kit.runtimes.eager.Eager.clock", lambda _, one, *inputs: lambda: parameters(one) * 1e-9)
    monkeypatch.setattr(OnnxRuntime, "file_clock", lambda _, file: (1e-9 * file.bytes).__float__)


def searched(runtime=INT8, **options):
    model = nn.Sequential(nn.Conv2d(3, 128, 1), nn.ReLU(), nn.Conv2d(128, 128, 4), nn.Flatten()).eval()
    options = {"runtime": runtime, "recover": 0, "dimensions": "channels", "speedups": [1.5]} | options
    return model, search(model, X[:2], [X], **options)


def run(path):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"input": X.numpy()})[0])


def test_the_file_that_is_timed_and_scored_is_the_one_that_ships(monkeypatch):
    traces, trace = [], files.export_program
    monkeypatch.setattr(files, "export_program", lambda *args: traces.append(1) or trace(*args))
    _, found = searched(evaluate=lambda model: model(input=X).square().mean())
    exported, (dense, alone, *cuts) = found.export("out/model.onnx"), found.points
    assert alone.kind == "int8 alone" and found.best is cuts[-1] and len(traces) == 1 + len(cuts)
    assert found.best.metric == run("out/model.onnx").square().mean() != found.model(X).square().mean()
    assert found.best.speedup == pytest.approx(dense.file_bytes / os.path.getsize("out/model.onnx"))
    assert found.best.speedup >= 1.5 * alone.speedup and exported.quantisation == "static"
    assert json.dumps(found.as_json()) and "int8 alone" in search_page(found, "")
    with pytest.raises(ValueError, match="must end in"):
        found.export("model.pt2")

    folder = found.best.file.folder.path
    del found, cuts
    gc.collect()
    assert not folder.exists()


def test_int8_alone_wins_if_no_cut_beats_it():
    model, found = searched(max_drop=0.01, speedups=[8], task="regression")
    found.export("model.onnx")
    assert found.best.kind == "int8 alone" and "It is int8 alone" in found.verdict
    wanted = model(X).detach()
    assert 1 - found.best.metric == pytest.approx((run("model.onnx") - wanted).var() / wanted.var(0).mean(), rel=0.5)


def test_where_int8_is_no_faster_it_says_so_and_ships_the_float_file(monkeypatch):
    monkeypatch.setattr(OnnxRuntime, "file_clock", lambda _, file: (1 / file.bytes).__float__)
    with pytest.warns(UserWarning, match="int8 is no faster on this CPU"):
        model, found = searched(speedups=[1e6])
    assert found.export("model.onnx").quantisation is None
    torch.testing.assert_close(run("model.onnx"), model(X))


def test_an_evaluate_that_goes_round_the_file_is_refused():
    with pytest.raises(ValueError, match="never called the model's forward"):
        searched(evaluate=lambda model: model[0](X).mean())


def test_under_another_runtime_the_chosen_model_is_exported():
    _, found = searched("eager")
    found.export("model.pt2")
    torch.testing.assert_close(torch.export.load("model.pt2").module()(X), found.model(X))
    assert found.best.kind == "pruned"
