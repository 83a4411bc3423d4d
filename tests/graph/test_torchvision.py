"""torchvision's models: they meet the budget, equal the masked model, train and reload."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

import prune_kit
from tests.helpers import macs, randomise_norms, relative_error

HALVED = """alexnet vgg11_bn resnet18 resnet50 resnext50_32x4d wide_resnet50_2 densenet121 squeezenet1_1 googlenet
    inception_v3 mobilenet_v2 mobilenet_v3_small mnasnet0_5 efficientnet_b0 efficientnet_v2_s regnet_x_400mf
    regnet_y_400mf fcn_resnet50 deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large r3d_18"""
TRIMMED = "shufflenet_v2_x0_5 convnext_tiny vit_b_32 swin_t swin_v2_t maxvit_t"
DETECTORS = """fasterrcnn_mobilenet_v3_large_320_fpn retinanet_resnet50_fpn fcos_resnet50_fpn
    ssdlite320_mobilenet_v3_large"""
SHAPES = {"inception_v3": (3, 299, 299), "r3d_18": (3, 4, 16, 16)}
ARGUMENTS = {
    "googlenet": {"init_weights": False},
    "inception_v3": {"init_weights": False},
    "fcn_resnet50": {"weights_backbone": None, "aux_loss": True},
    "deeplabv3_mobilenet_v3_large": {"weights_backbone": None, "aux_loss": True},
    "lraspp_mobilenet_v3_large": {"weights_backbone": None},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {"min_size": 128, "box_score_thresh": 0.0, "rpn_post_nms_top_n_test": 20},
    "retinanet_resnet50_fpn": {"min_size": 64, "score_thresh": 0.0, "topk_candidates": 20},
    "fcos_resnet50_fpn": {"min_size": 64, "score_thresh": 0.0, "topk_candidates": 20},
    "ssdlite320_mobilenet_v3_large": {"topk_candidates": 20},
}
WHOLE = ("resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0")


def narrow_classifier(model):
    """Nine tenths of AlexNet's and VGG's weights lie in two hidden layers."""
    layers = [(name, layer) for name, layer in model.classifier.named_children() if isinstance(layer, nn.Linear)]
    widths = layers[0][1].in_features, 128, 128, 1000
    for (name, _), inputs, outputs in zip(layers, widths, widths[1:]):
        setattr(model.classifier, name, nn.Linear(inputs, outputs))
    return model


def plain_cnn(name):
    with torch.device("meta"):
        model = narrow_classifier(models.get_model(name))
    for layer in model.to_empty(device="cpu").modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return model


SWIN = {"patch_size": [4, 4], "embed_dim": 96, "depths": [2, 2, 2], "num_heads": [3, 6, 12]}
SWIN_V2 = {
    "block": models.swin_transformer.SwinTransformerBlockV2,
    "downsample_layer": models.swin_transformer.PatchMergingV2,
}
# The same classes and blocks with fewer weights, which would take long even to draw.
SMALLER = {
    "alexnet": partial(plain_cnn, "alexnet"),
    "vgg11_bn": partial(plain_cnn, "vgg11_bn"),
    "wide_resnet50_2": partial(models.ResNet, models.resnet.Bottleneck, [2, 2, 1, 1], width_per_group=128),
    "densenet121": partial(models.DenseNet, block_config=(6, 4, 4, 4)),
    "vit_b_32": partial(models.VisionTransformer, 64, 32, num_layers=2, num_heads=12, hidden_dim=768, mlp_dim=3072),
    "swin_t": partial(models.SwinTransformer, **SWIN, window_size=[7, 7]),
    "swin_v2_t": partial(models.SwinTransformer, **SWIN, **SWIN_V2, window_size=[8, 8]),
    "maxvit_t": partial(models.MaxVit, (64, 64), 64, 2, [64, 128, 256], [2, 1, 1], 32, 0.2),
}


def drop_repeats(model):
    """Of a run of equal residual blocks, the first shows what the others would."""
    for stage in [module for module in model.modules() if isinstance(module, nn.Sequential)]:
        forms = [[tensor.shape for tensor in block.parameters()] for block in stage]
        for index in reversed(range(2, len(stage))):
            if len(forms[index]) > 4 and forms[index] == forms[index - 1]:
                stage[index] = nn.Identity()
    return model


def build(name, **options):
    if name in SMALLER:
        return SMALLER[name]()
    model = models.get_model(name, **ARGUMENTS.get(name, {}), **options)
    return model if name in WHOLE else drop_repeats(model)


def check_reload(small, fresh_model, path):
    prune_kit.save(small, path)
    loaded = prune_kit.load(fresh_model, path).eval()
    path.unlink()
    assert repr(loaded) == repr(small)
    return loaded


@pytest.mark.parametrize("name", HALVED.split() + TRIMMED.split())
def test_model(name, tmp_path):
    budget, shape = 0.5 if name in HALVED.split() else 0.8, SHAPES.get(name, (3, 64, 64))
    model = randomise_norms(build(name)).eval()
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
    model = build(name, weights_backbone=None, num_classes=3)
    if model.transform.fixed_size:
        model.transform.fixed_size = 128, 128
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
