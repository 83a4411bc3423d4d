"""Whole torchvision models: they meet the budget, equal the masked model, train and reload."""

import pytest
import torch
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision.ops import FrozenBatchNorm2d

import prune_kit
from tests.engine.helpers import macs, randomise_norms, relative_error

HALVED = """alexnet vgg11_bn resnet18 resnet50 resnext50_32x4d wide_resnet50_2 densenet121 squeezenet1_1 googlenet
    inception_v3 mobilenet_v2 mobilenet_v3_small mnasnet0_5 efficientnet_b0 efficientnet_v2_s regnet_x_400mf
    regnet_y_400mf fcn_resnet50 deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large r3d_18"""
TRIMMED = "shufflenet_v2_x0_5 convnext_tiny vit_b_32 swin_t swin_v2_t maxvit_t"
DETECTORS = """fasterrcnn_mobilenet_v3_large_320_fpn retinanet_resnet50_fpn fcos_resnet50_fpn
    ssdlite320_mobilenet_v3_large"""
SHAPES = {"inception_v3": (3, 299, 299), "maxvit_t": (3, 224, 224), "r3d_18": (3, 4, 32, 32)}
ARGUMENTS = {
    "googlenet": {"init_weights": False},
    "inception_v3": {"init_weights": False},
    "vit_b_32": {"image_size": 64},
    "fcn_resnet50": {"weights_backbone": None, "aux_loss": True},
    "deeplabv3_mobilenet_v3_large": {"weights_backbone": None, "aux_loss": True},
    "lraspp_mobilenet_v3_large": {"weights_backbone": None},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {"min_size": 128, "box_score_thresh": 0.0, "rpn_post_nms_top_n_test": 20},
    "retinanet_resnet50_fpn": {"min_size": 64, "score_thresh": 0.0, "topk_candidates": 20},
    "fcos_resnet50_fpn": {"min_size": 64, "score_thresh": 0.0, "topk_candidates": 20},
    "ssdlite320_mobilenet_v3_large": {"topk_candidates": 20},
}


def check_reload(small, fresh_model, path):
    prune_kit.save(small, path)
    loaded = prune_kit.load(fresh_model, path).eval()
    path.unlink()
    assert repr(loaded) == repr(small)
    return loaded


@pytest.mark.parametrize("name", HALVED.split() + TRIMMED.split())
def test_model(name, tmp_path):
    budget, shape = 0.5 if name in HALVED.split() else 0.8, SHAPES.get(name, (3, 64, 64))
    model = randomise_norms(torchvision.models.get_model(name, **ARGUMENTS.get(name, {}))).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.any():  # ViT's head starts at zero
            layer.reset_parameters()
    example, fresh = torch.randn(1, *shape), torch.randn(2, *shape)
    dense = macs(model, example)
    pruner = prune_kit.Pruner(model, example, keep_macs=budget)
    pruner.step(1.0)
    small = pruner.shrink()

    kept = macs(small, example)
    assert budget - 0.02 <= kept / dense <= budget
    assert pruner.summary()["macs"]["kept"] == kept
    with torch.no_grad():
        output = small(fresh)
        assert relative_error(output, model(fresh)) <= 1e-4
        assert relative_error(check_reload(small, model, tmp_path / "small.pt")(fresh), output) == 0
    sum(output.square().mean() for output in tree_leaves(small.train()(fresh))).backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in small.parameters())


def freeze_norms(module):
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(module, name, FrozenBatchNorm2d(child.num_features))
        freeze_norms(child)


@pytest.mark.parametrize("frozen", [False, True], ids=["BatchNorm", "FrozenBatchNorm"])
@pytest.mark.parametrize("name", DETECTORS.split())
def test_detector(name, frozen, tmp_path):
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **ARGUMENTS[name])
    if frozen:
        freeze_norms(model)
    randomise_norms(model).eval()
    example, fresh = [torch.rand(3, 64, 64)], [torch.rand(3, 64, 64), torch.rand(3, 64, 64)]
    dense = macs(model, example)
    pruner = prune_kit.Pruner(model, (example,), keep_macs=0.8)
    pruner.step(1.0)
    small = pruner.shrink()

    assert 0.78 <= macs(small, example) / dense <= 0.8

    def raw_predictions(detector):
        """Before NMS, whose choice among an untrained model's near ties turns on the last bit."""
        features = list(detector.backbone(detector.transform(fresh)[0].tensors).values())
        return (detector.rpn.head if hasattr(detector, "rpn") else detector.head)(features)

    with torch.no_grad():
        assert relative_error(raw_predictions(small), raw_predictions(model)) <= 1e-4
        assert relative_error(check_reload(small, model, tmp_path / "small.pt")(fresh), small(fresh)) == 0
    targets = [{"boxes": torch.tensor([[8.0, 8, 40, 48]]), "labels": torch.tensor([1])}] * 2
    sum(small.train()(fresh, targets).values()).backward()
    assert all(parameter.grad is None or parameter.grad.isfinite().all() for parameter in small.parameters())
    assert next(small.backbone.parameters()).grad.any()
