import logging
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from prune_kit import export
from prune_kit.runtimes.onnx_runtime import OnnxRuntime


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3)
        self.conv.weight.data[0] = 0

    def forward(self, images):
        return self.conv(images).mean((2, 3)).masked_fill(torch.arange(16) == 5, -math.inf)


def test_kernels_keep_their_sums_and_masked_scores_are_no_drift(tmp_path):
    model, images = Masking(), torch.rand(32, 3, 8, 8)
    result = export(model, images[:1], path := tmp_path / "model.onnx", int8=True, calibration=images)
    assert result.drift < 0.05

    stored = {one.name: onnx.numpy_helper.to_array(one) for one in onnx.load(path).graph.initializer}
    exact = model.conv.weight.detach().numpy() / stored["conv.weight_scale"].reshape(-1, 1, 1, 1)
    errors = stored["conv.weight_quantized"] - exact
    assert np.abs(stored["conv.weight_quantized"]).max() == 64
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum((2, 3))).max() < 0.501


def prefer(monkeypatch, method, gain=100):
    """The file of `method` times as `gain` times the faster."""
    monkeypatch.setattr(OnnxRuntime, "file_clock", lambda _, file: lambda: 1 / gain if file.path.stem == method else 1)


@pytest.mark.parametrize("method", ["dynamic", "static"])
def test_the_faster_method_is_taken_and_covers_a_layer_that_runs_twice(method, tmp_path, monkeypatch):
    prefer(monkeypatch, method)
    monkeypatch.setattr(logging.root, "handlers", [])
    shared, data = nn.Linear(256, 256), torch.randn(64, 4, 8)
    model = nn.Sequential(nn.Linear(8, 256), shared, nn.ReLU(), shared, nn.Flatten(0, 1), shared)
    result = export(model, data[:2], path := tmp_path / "model.onnx", int8=True, calibration=data, task="regression")
    assert result.quantisation == method and result.drift < 0.1 and not logging.root.handlers
    graph = onnx.load(path).graph
    assert any(node.op_type == "DynamicQuantizeLinear" for node in graph.node) == (method == "dynamic")
    assert {one.data_type for one in graph.initializer if len(one.dims) > 1} == {onnx.TensorProto.INT8}


def test_a_little_speed_does_not_pay_for_a_large_loss(tmp_path, monkeypatch):
    prefer(monkeypatch, "static", gain=1.2)
    batches = [torch.randn(8, 16) * scale for scale in (1000, 1, 1, 1)]  # the first widens the static range
    result = export(nn.Linear(16, 4), batches[1], tmp_path / "model.onnx", int8=True, calibration=batches)
    assert result.quantisation == "dynamic" and "int8 is no faster on this CPU" in str(result)


def test_transposed_convs_become_int8_unless_they_are_grouped(tmp_path):
    layers = nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 4, 2, 2), nn.ReLU(), nn.ConvTranspose2d(4, 6, 2, groups=2)
    images = torch.rand(32, 3, 6, 6)
    result = export(nn.Sequential(*layers), images[:1], path := tmp_path / "model.onnx", int8=True, calibration=images)
    shapes = [list(one.dims) for one in onnx.load(path).graph.initializer if one.data_type == onnx.TensorProto.INT8]
    assert [8, 4, 2, 2] in shapes and [4, 3, 2, 2] not in shapes and result.drift < 0.2


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(2**14, 64), nn.Linear(64, 64)
        self.table.weight.data[1] *= 1000
        self.table.weight.data[2] = 0

    def forward(self, ids):
        rows = self.table(ids)
        return rows, self.layer(self.table(ids.flip(1))) @ self.table.weight.T


@pytest.mark.parametrize("method", ["dynamic", "static"])
@pytest.mark.filterwarnings("ignore:.*int8")
def test_a_large_table_becomes_int8_and_its_short_rows_stay_exact(method, tmp_path, monkeypatch):
    prefer(monkeypatch, method)
    model, ids = Tied().eval(), torch.randint(3, 2**14, (32, 3))
    export(model, ids[:2], path := tmp_path / "model.onnx", int8=True, calibration=ids, task="regression")
    assert path.stat().st_size < 0.6 * model.table.weight.nbytes  # once to look up, and once as the head
    wanted = model.table.weight.detach()[None, :4].numpy()
    rows = onnxruntime.InferenceSession(path).run(None, {"ids": np.arange(4)[None]})[0]
    assert (np.abs(rows - wanted) <= np.abs(wanted).max(2, keepdims=True) / 250).all()


@pytest.mark.parametrize("method", ["dynamic", "static"])
def test_a_residual_sum_is_not_fused_into_the_slow_norm(method, tmp_path, monkeypatch):
    prefer(monkeypatch, method)
    model, data = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(32, 5, 32)
    result = export(model, data[:2], path := tmp_path / "model.onnx", int8=True, calibration=data, task="regression")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(path, options)
    ops = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert ops.count("LayerNormalization") == 2 and result.drift < 0.05
