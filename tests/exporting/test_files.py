import os
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

from prune_kit import export
from prune_kit.exporting.fidelity import check
from prune_kit.exporting.onnx import copy_onnx
from prune_kit.exporting.outputs import Outputs
from prune_kit.model.example import Example
from tests.helpers import Net


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    return {slot.name: torch.from_numpy(value) for slot, value in zip(session.get_outputs(), outputs)}


class KeyValueCache:
    def __init__(self, keys):
        self.keys = keys


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(20, 16), nn.Embedding(8, 16), nn.Linear(16, 20)

    def forward(self, input_ids, attention_mask):
        states = (self.words(input_ids) + self.places(torch.arange(input_ids.shape[1]))) * attention_mask[..., None]
        return {"logits": self.head(states.cumsum(1)), "past_key_values": KeyValueCache(states)}


def sentences(count, length):
    mask = (torch.arange(length) < torch.randint(2, length + 1, (count, 1))).long()
    return {"attention_mask": mask, "input_ids": torch.randint(20, (count, length))}


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-5), (True, 0.1)])
def test_text_of_any_length_runs_and_a_cache_is_left_out(int8, tolerance):
    model, fresh = Text(), sentences(5, 3)
    batches = [sentences(16, length) for length in (8, 4, 6)]
    result = export(model, sentences(1, 8), "model.onnx", int8=int8, calibration=batches)
    assert result.inputs == {"attention_mask": [None, None], "input_ids": [None, None]} and result.outputs == ["logits"]
    assert onnxruntime.InferenceSession("model.onnx").get_inputs()[0].shape == ["batch", "length"]
    wanted = model(**fresh)["logits"]
    assert (run("model.onnx", **fresh)["logits"] - wanted).norm() < tolerance * wanted.norm()


def test_a_program_takes_any_length_too():
    model, fresh = Text(), sentences(5, 7)
    export(model, sentences(2, 4), "model.pt2")
    torch.testing.assert_close(torch.export.load("model.pt2").module()(**fresh)["logits"], model(**fresh)["logits"])


class Passing(Text):
    def forward(self, **inputs):
        return super().forward(**inputs)


def test_a_forward_that_takes_any_keywords_keeps_its_sizes_free():
    model, fresh = Passing(), sentences(5, 7)
    for path in ("model.onnx", "model.pt2"):
        export(model, sentences(2, 4), path)
    for found in (run("model.onnx", **fresh), torch.export.load("model.pt2").module()(**fresh)):
        torch.testing.assert_close(found["logits"], model(**fresh)["logits"])


def test_a_length_that_the_trace_depends_on_stays_fixed_with_a_warning():
    model = Net(lambda net, ids: sum(net.words(ids[:, at]) for at in range(ids.shape[1])), words=nn.Embedding(9, 4))
    with pytest.warns(UserWarning, match="keeps the example's in axis 1"):
        assert list(export(model, torch.randint(9, (2, 5)), "model.pt2").inputs.values()) == [[None, 5]]


def test_dynamic_frees_every_size_that_the_model_allows():
    model, fresh = nn.Sequential(nn.Conv2d(4, 2, 3, padding=1), nn.ReLU()), torch.randn(1, 4, 9, 6)
    result = export(model, torch.randn(2, 4, 4, 4), "model.onnx", dynamic=True, outputs=["masks"])
    assert result.inputs == {"input": [None, 4, None, None]}
    torch.testing.assert_close(run("model.onnx", input=fresh)["masks"], model(fresh))
    assert export(model, fresh, "model.pt2", dynamic=False).inputs == {"input": [1, 4, 9, 6]}


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (
            lambda net, x: net.layer(x) if x.sum() > 0 else x,
            r"^torch.export can't trace.*data-dependent(?!.*batch size).*x.sum",
        ),
        (lambda net, x: torch.stack([net.layer(row) for row in list(x)]), "only with a fixed batch size"),
    ],
)
def test_an_error_names_the_true_cause(forward, cause):
    with pytest.raises(ValueError, match=cause):
        export(Net(forward, layer=nn.Linear(4, 4)), torch.ones(2, 4), "model.pt2")
    assert not os.listdir()


@dataclass
class Result:
    scores: torch.Tensor
    maps: list


RESULT = Result(torch.ones(1), [torch.ones(2), torch.ones(3)])


@pytest.mark.parametrize(
    ("output", "option", "names"),
    [
        (torch.ones(1), None, {"output": "output"}),
        ((torch.ones(1), torch.ones(2)), None, {"0": "output_0", "1": "output_1"}),
        ((torch.ones(1), torch.ones(2)), ["boxes", "scores"], {"0": "boxes", "1": "scores"}),
        ((torch.ones(1), torch.ones(2)), {1: "scores"}, {"1": "scores"}),
        (RESULT, "maps", {"maps.0": "maps.0", "maps.1": "maps.1"}),
        (RESULT, {"maps": "p", "scores": "s"}, {"maps.0": "p.0", "maps.1": "p.1", "scores": "s"}),
    ],
)
def test_outputs_are_picked_or_named(output, option, names):
    assert list(Outputs(output, option).names.items()) == list(names.items())


@pytest.mark.parametrize(
    ("option", "cause"),
    [(["score"], "outputs are .*'scores'"), ({"scores": "a", "maps.0": "a"}, "same name"), ([], "list"), (3, "list")],
)
def test_bad_outputs(option, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Outputs(RESULT, option)


def test_an_output_may_be_an_input_or_repeated_or_share_a_name():
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return {"x": x, "linear": y.relu(), "weight": y, "again": y}

    model, x = Model(4, 3), torch.randn(5, 4)
    export(model, x, "model.onnx")
    wanted = {"x_output" if name == "x" else name: value for name, value in model(x).items()}
    torch.testing.assert_close(run("model.onnx", x=x), wanted)


def test_a_dataclass_becomes_a_dict_in_a_program():
    model, x = Net(lambda net, x: Result(net.layer(x), [x + 1]), layer=nn.Linear(4, 3)), torch.randn(5, 4)
    export(model, x, "model.pt2")
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), {"scores": model(x).scores, "maps.0": x + 1})


def test_the_check_sees_a_file_that_is_right_only_at_the_traced_length():
    def forward(net, ids):
        return net.words(ids).sum(1) / (4 if torch.compiler.is_exporting() else ids.shape[1])

    with pytest.warns(UserWarning, match=r"keeps the example's in axis 1.*differs by"):
        result = export(Net(forward, words=nn.Embedding(9, 4)), torch.randint(9, (2, 4)), "model.pt2")
    assert list(result.inputs.values()) == [[None, 4]]


def test_the_task_excuses_another_order_of_boxes_but_not_other_boxes_or_logits():
    def detect(net, images):
        cells = net.layer(images).flatten(2).mT
        scores, rows = cells[..., 4].sigmoid().topk(6)
        corner = cells[..., :2].gather(1, rows[..., None].expand(-1, -1, 2)) * 50
        return {"boxes": torch.cat([corner, corner + 5], 2), "scores": scores}

    def checked(model, change):
        call = Example((torch.randn(2, 3, 8, 8),))
        outputs = Outputs(call.run(model))
        return check(lambda one: change(outputs.tensors(one.run(model))), model, [call], outputs, None)

    detector = Net(detect, layer=nn.Conv2d(3, 5, 1))
    checked(detector, lambda outputs: [output.flip(1) for output in outputs])
    with pytest.raises(ValueError, match=r"'boxes' differs.*mAP"):
        checked(detector, lambda outputs: [outputs[0] + 3, outputs[1]])
    with pytest.raises(ValueError, match="differs by 1 "):  # with every top class kept
        checked(nn.Sequential(nn.Flatten(), nn.Linear(192, 10)), lambda outputs: [2 * outputs[0]])


def test_a_full_disk_raises_and_keeps_the_earlier_file():
    resource = pytest.importorskip("resource")
    Path("model.pt2").write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))  # with room for pytest's own files
    try:
        with pytest.raises(OSError, match="pt2 could not be written"):
            export(nn.Linear(2048, 2049), torch.randn(2, 2048), "model.pt2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == ["model.pt2"] and Path("model.pt2").read_text() == "earlier"


def test_a_copy_finds_its_weights_under_its_own_name(monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1000)
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    export(model, x, "first.onnx")
    copy_onnx(Path("first.onnx"), Path("second.onnx"))
    os.remove("first.onnx.data")
    torch.testing.assert_close(run("second.onnx", input=x)["output"], model(x))


def test_a_model_that_keeps_anchors_for_its_latest_shape_takes_any_batch():
    class Model(nn.Conv2d):
        shape, anchors = None, torch.empty(0)

        def forward(self, x):
            if self.shape != x.shape:
                self.shape, self.anchors = x.shape, torch.arange(x.shape[3])
            return super().forward(x) + self.anchors

    model, x = Model(3, 2, 1), torch.randn(5, 3, 4, 4)
    model(x[:2])
    export(model, x[:2], "model.pt2")
    for batch in (x[:1], x[:2], x):
        torch.testing.assert_close(torch.export.load("model.pt2").module()(batch), model(batch))
