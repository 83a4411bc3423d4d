import os
from pathlib import Path

import fsspec
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from prune_kit import export

IMAGES = torch.randn(64, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Mixed(nn.Module):
    """Convs, then a residual linear layer. Its inputs have a batch axis, another axis, and none."""

    def __init__(self):
        super().__init__()
        self.convs = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Dropout(), nn.Conv2d(64, 64, 3))
        self.inner, self.head = nn.Linear(64, 64), nn.Linear(64, 5)

    def forward(self, images, offsets=0, scale=1):
        features = self.convs(images).mean((2, 3))
        return self.head(features + self.inner(features)) * scale + offsets


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {name: value.numpy() for name, value in inputs.items()})[0])


def test_files_take_any_batch_and_hold_no_source_paths(device):
    model, others = Mixed().to(device), {"scale": torch.tensor(2.0), "offsets": torch.arange(5.0)}
    for path in ("model.pt2", "memory://deploy/model.onnx"):
        result = export(model, others | {"images": IMAGES[:1]}, path)
        with fsspec.open(path) as file:
            raw = file.read()
        assert result.file_bytes == len(raw) and b".py" not in raw
    assert model.training and os.listdir() == ["model.pt2"]
    torch.testing.assert_close(run(raw, images=IMAGES, **others), model.cpu().eval()(IMAGES, **others))


@pytest.mark.parametrize("dynamic_batch", [True, False])
def test_a_program_holds_nothing_of_the_example(dynamic_batch):
    export(Mixed(), IMAGES[:2].clone(), "model.pt2", dynamic_batch=dynamic_batch)
    assert IMAGES[0].numpy().tobytes() not in Path("model.pt2").read_bytes()
    with pytest.raises((RuntimeError, AssertionError), match="8"):  # it still checks its input
        torch.export.load("model.pt2").module()(IMAGES[:2, :, :6])


def test_weights_in_a_second_file_go_with_the_model(monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1000)
    model = Mixed().eval()
    for options, tolerance in (({}, 1e-5), ({"int8": True, "calibration": [IMAGES]}, 0.02)):
        result = export(model, IMAGES[:1], "out/model.onnx", **options)
        assert sorted(os.listdir("out")) == ["model.onnx", "model.onnx.data"]
        assert result.file_bytes == sum(path.stat().st_size for path in Path("out").iterdir())
        torch.testing.assert_close(run("out/model.onnx", images=IMAGES), model(IMAGES), atol=tolerance, rtol=0)


def test_int8_reports_what_the_file_does():
    model = Mixed().eval()
    labelled = [(images, torch.zeros(len(images))) for images in IMAGES.split(20)]
    result = export(
        model, IMAGES[:4], "model.onnx", int8=True, calibration=labelled, dynamic_batch=False, task="classification"
    )
    found, wanted = torch.cat([run("model.onnx", images=images) for images in IMAGES.split(4)]), model(IMAGES).detach()
    assert result.drift == pytest.approx(((found - wanted).square().mean().sqrt() / wanted.std()).item(), rel=0.3)
    assert 0 < result.drift < 0.1 and result.agreement == 1
    assert result.file_bytes == os.path.getsize("model.onnx") < 0.4 * result.float_bytes
    assert "16 held-out samples" in str(result) and f"{result.speedup:.2f}× as fast" in str(result)
    assert b".py" not in Path("model.onnx").read_bytes()
    graph = onnx.load("model.onnx").graph
    assert sum(len(one.dims) > 1 and one.data_type == onnx.TensorProto.INT8 for one in graph.initializer) == 4


class TakesADict(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["small"]) + super().forward(batch["large"]) / 100


def test_int8_finds_the_inputs_in_a_dict_by_name():
    model, small, large = TakesADict(4, 3), torch.randn(64, 4), 100 * torch.randn(64, 4)
    example, batch = {"small": small[:1], "large": large[:1]}, {"large": large, "small": small, "label": small[:, 0]}
    export(model, example, "model.onnx", int8=True, calibration=[batch])
    found = run("model.onnx", batch_small=small, batch_large=large)
    assert (found - model(batch)).std() < 0.2 * found.std()
    with pytest.raises(ValueError, match="lacks the input 'large'"):
        export(model, example, "model.onnx", int8=True, calibration=[{"small": small}])


def test_a_file_that_int8_ruins_comes_with_a_warning():
    model = nn.Linear(4, 3, bias=False).requires_grad_(False)
    model.weight[:, 0] = 0
    outliers = torch.randn(32, 4) * torch.tensor([1e5, 1, 1, 1])
    with pytest.warns(UserWarning, match="int8 changes this model's outputs a lot"):
        export(model, outliers[:1], "model.onnx", int8=True, calibration=outliers)


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        ("model.engine", {}, "must end in"),
        ("model.onnx", {"int8": True}, "calibration data"),
        ("model.pt2", {"int8": True, "calibration": IMAGES}, "needs a .onnx"),
        ("model.onnx", {"int8": True, "calibration": IMAGES[..., :6]}, r"shape \[8, 3, 8, 6\].*dynamic=True"),
        ("model.onnx", {"int8": True, "calibration": IMAGES.byte()}, "holds torch.uint8"),
    ],
)
def test_a_mistake_writes_nothing(path, options, cause):
    with pytest.raises(ValueError, match=cause):
        export(Mixed(), IMAGES[:1], path, **options)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        (torch.ones(2, 5), "does not run on example_inputs"),
        (torch.ones(4), "does not run at another batch size"),
        (torch.ones(0, 4), "only empty ones"),
        (torch.full((2, 4), torch.nan), "own output on the example holds NaN"),
    ],
)
def test_a_bad_example_is_not_blamed_on_the_exporter(example, cause):
    with pytest.raises(ValueError, match=cause):
        export(nn.Linear(4, 3), example, "model.pt2")
    assert not os.listdir()
