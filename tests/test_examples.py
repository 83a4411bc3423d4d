"""Each script in examples/ runs as written, on less data and with a narrower ResNet."""

import os
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import sklearn.datasets
import timm
import torch
import torchvision
from lightning.pytorch import Trainer
from PIL import Image

import prune_kit
import prune_kit.recipes
from prune_kit.graph.tracer import count_macs
from prune_kit.model.example import Example
from tests.callbacks.helpers import conv_weights
from tests.cli.helpers import macs
from tests.recipes.samples import (
    write_detector,
    write_images,
    write_lines,
    write_photos,
    write_segmenter,
    write_text_model,
)

EXAMPLES = Path(__file__).parents[1] / "examples"


class NarrowResNet(torchvision.models.ResNet):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.fc = torch.nn.Linear(128, self.fc.out_features)

    def _make_layer(self, block, planes, *args, **options):
        return super()._make_layer(block, max(64, planes // 4), *args, **options)


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Runs a script in an empty folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning leaves its seed there
    monkeypatch.setattr(torchvision.models.resnet, "ResNet", NarrowResNet)
    monkeypatch.setattr("prune_kit.callbacks.report.make_figures", lambda *_: {})  # TensorBoard's are slow to draw
    digits = sklearn.datasets.load_digits()
    digits.images, digits.target = digits.images[:100], digits.target[:100]
    monkeypatch.setattr(sklearn.datasets, "load_digits", lambda: digits)

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *args])
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    return run


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= globals().keys()


def test_trainer(example):
    script = example("trainer")
    assert 0.48 <= macs(script["small"], 1, 1, 8, 8) / macs(script["build"](), 1, 1, 8, 8) <= 0.5


def test_compiled(example):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=backend):
        script = example("compiled")
    (graph,) = graphs
    assert "filter_l1" in graph.code
    kernels = torch.cat([(weight == 0).all(3).all(2).flatten() for weight in conv_weights(script["module"])])
    assert kernels.float().mean() == pytest.approx(0.8, abs=0.01)


def test_plain_loop(example):
    script = example("plain_loop")
    dense = torchvision.models.resnet18(num_classes=10)
    before = sum(map(torch.numel, dense.parameters()))
    small = prune_kit.load(dense, "pruned.pt")
    assert 0.23 <= sum(map(torch.numel, small.parameters())) / before <= 0.25
    torch.testing.assert_close(small.state_dict(), script["model"].state_dict())


def test_fabric_loop(example, capsys):
    first = example("fabric_loop")
    for weight in conv_weights(first["network"])[1:]:  # the stem has one input channel
        assert ((weight.movedim(1, -1).reshape(-1, 4) == 0).sum(1) >= 2).all()
    assert "epoch 5" in capsys.readouterr().out
    resumed = example("fabric_loop")
    assert "epoch" not in capsys.readouterr().out
    assert resumed["pruner"].progress == 1
    torch.testing.assert_close(resumed["network"].state_dict(), first["network"].state_dict())


@pytest.mark.usefixtures("brief_recovery")
def test_timm_resnet(example, monkeypatch):
    create = timm.create_model
    small_input = {"input_size": (3, 32, 32)}
    monkeypatch.setattr(timm, "create_model", lambda name, **_: create(name, pretrained_cfg_overlay=small_input))
    monkeypatch.setitem(timm.models.resnet.__dict__, "ResNet", partial(timm.models.ResNet, channels=(16, 32, 32, 64)))
    for index in range(10):
        Image.fromarray(torch.randint(256, (40, 40, 3), dtype=torch.uint8).numpy()).save(f"{index}.jpg")
    script = example("timm_resnet", ".")
    assert 0.6 <= macs(script["small"], 1, 3, 32, 32) / macs(script["model"], 1, 3, 32, 32) <= 0.7
    torch.testing.assert_close(script["reloaded"].eval()(script["images"]), script["small"](script["images"]))


def test_fine_tune(example, monkeypatch):
    def build(*_, num_classes, **__):
        """Filters that resemble each other, as learnt ones do."""
        model = timm.models.ResNet(timm.models.resnet.BasicBlock, (1,) * 4, num_classes, channels=(16,) * 4)
        for weight in conv_weights(model):
            weight += weight[0].clone()
        return model

    monkeypatch.setattr(timm, "create_model", build)
    folder = prune_kit.recipes.ImageFolder
    monkeypatch.setattr(prune_kit.recipes, "ImageFolder", lambda **options: folder(**options | {"image_size": 32}))
    script = example("fine_tune", str(write_images(Path("images"), count=3)))
    assert [row["progress"] for row in script["pruning"].history] == [0, 1, 1, 1]
    assert script["pruning"].pruner.summary()["drift"]
    dense = partial(build, num_classes=len(script["data"].classes))
    assert macs(prune_kit.load(dense(), "pruned.pt"), 1, 3, 32, 32) <= 0.5 * macs(dense(), 1, 3, 32, 32)


def test_segmentation(example, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.Trainer", partial(Trainer, limit_train_batches=1, limit_val_batches=1))
    script = example("segmentation")
    build = script["Segmenter"]
    small = prune_kit.load(build(), next(Path().rglob("*.ckpt")))
    assert 0.48 <= macs(small, 1, 3, 64, 64) / macs(build(), 1, 3, 64, 64) <= 0.5
    assert small(torch.randn(1, 3, 64, 64)).shape == (1, 4, 64, 64)
    assert "LR-ASPP on discs" in Path("report.html").read_text(encoding="utf-8")


def test_huggingface_trainer(example):
    script = example("huggingface_trainer")
    small, images = script["small"], script["images"]
    assert 0.45 <= macs(small, 1, 1, 8, 8) / macs(script["build"](), 1, 1, 8, 8) <= 0.5
    torch.testing.assert_close(small(images).logits, script["model"].cpu().eval()(images).logits, atol=1e-4, rtol=0)
    assert torch.equal(script["reloaded"].eval()(images).logits, small(images).logits)


def test_unet(example):
    script = example("unet")
    assert 0.35 <= macs(script["small"], 1, 1, 16, 16) / macs(script["model"], 1, 1, 16, 16) <= 0.4
    assert script["after"] > script["before"] - 0.02 > 0.8
    torch.testing.assert_close(prune_kit.load(script["UNet"](), "unet.pt").state_dict(), script["small"].state_dict())


def kept_by_example(example, name, dense, data, inputs, saved):
    """The fraction of the MACs that a script leaves of the model in the folder "model", whose file must open."""
    before = count_macs(dense, Example((inputs,)))
    small = example(name, "model", str(data))["small"]
    torch.testing.assert_close(prune_kit.load(dense, saved)(inputs).logits, small(inputs).logits)
    return count_macs(small, Example((inputs,))) / before


@pytest.mark.usefixtures("brief_recovery")
def test_hub_segmenter(example):
    dense, photos = write_segmenter(Path("model")), write_photos(Path("photos"))
    assert kept_by_example(example, "hub_segmenter", dense, photos, torch.rand(1, 3, 16, 16), "segmenter.pt") <= 0.6


@pytest.mark.usefixtures("brief_recovery")
def test_hub_detector(example):
    dense, photos = write_detector(Path("model")), write_photos(Path("photos"))
    assert kept_by_example(example, "hub_detector", dense, photos, torch.rand(1, 3, 16, 16), "detector.pt") <= 0.8


@pytest.mark.usefixtures("brief_recovery")
def test_hub_text(example):
    dense, _ = write_text_model(Path("model")), write_lines(Path("lines.txt"))
    assert kept_by_example(example, "hub_text", dense, "lines.txt", torch.ones(1, 16).long(), "classifier.pt") <= 0.5
