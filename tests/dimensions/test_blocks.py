import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

from prune_kit import Pruner, load, prune, save
from prune_kit.model.nested import tensors_in
from tests.helpers import Net, block, conv, macs, parameters, randomise_norms, relative_error, same_state

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")
BLOCKS = {"dimensions": ["blocks"], "recover": 0}
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def images(count):
    return torch.randn(count, 3, 32, 32)


class Plus(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def residual_net(blocks=4, width=16):
    body = [Plus(block(width, width), conv(width, width)) for _ in range(blocks)]
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 5))
    return randomise_norms(nn.Sequential(block(3, width, stride=2), *body, head)).eval()


def torchvision_resnet():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [2, 1, 1, 1])
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 5)
    return model


def convnext():
    stages = [torchvision.models.convnext.CNBlockConfig(8, None, 3)]
    return torchvision.models.ConvNeXt(stages, stochastic_depth_prob=0.1, layer_scale=1.0, num_classes=5)


def torchvision_vit():
    model = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=5)
    nn.init.normal_(model.heads.head.weight)
    return model


def timm_vit(**options):
    return timm.models.VisionTransformer(32, 8, num_classes=5, embed_dim=16, depth=2, num_heads=2, **options)


def hugging_face_vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, patch_size=8, **TINY))


def hugging_face_resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[2, 2], num_labels=5)
    return transformers.ResNetForImageClassification(config)


def timm_resnet():
    return timm.models.ResNet(
        timm.models.resnet.Bottleneck, (2, 2, 1, 1), 5, channels=(4, 4, 8, 8), zero_init_last=False
    )


def first(output):
    return next(tensors_in(output))


MODELS = {
    "torchvision resnet": (torchvision_resnet, images, 2),
    "timm resnet": (timm_resnet, images, 2),
    "hugging face resnet": (hugging_face_resnet, images, 3),
    "mobilenet": (lambda: torchvision.models.MobileNetV2(5, 0.5, [[2, 16, 3, 1]]), images, 2),
    "convnext": (convnext, images, 3),
    "timm convnext": (lambda: timm.models.ConvNeXt(depths=(1,) * 4, dims=(8,) * 4, ls_init_value=1.0), images, 4),
    "torchvision vit": (torchvision_vit, images, 4),
    "timm vit": (lambda: timm_vit(init_values=1.0, drop_path_rate=0.1), images, 4),
    "hugging face vit": (hugging_face_vit, images, 4),
    "bert": (
        lambda: transformers.BertModel(transformers.BertConfig(vocab_size=50, **TINY)),
        lambda count: torch.randint(50, (count, 6)),
        4,
    ),
    "encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2),
        lambda count: torch.randn(count, 6, 16),
        4,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_branch_is_found_and_removing_equals_masking(name, tmp_path):
    build, data, count = MODELS[name]
    model, fresh = randomise_norms(build()).eval(), data(3)
    summary = Pruner(model, data(2), keep_params=1.0, **BLOCKS).summary()
    assert len(summary["blocks"]) == count, summary["protected"]
    lowest = summary["params"]["minimum"]
    pruner = Pruner(model, data(2), keep_params=(lowest + 0.5) / parameters(model), **BLOCKS)
    pruner.step(1.0, calibration=[data(8)])
    small = pruner.shrink()
    assert all(each["removed"] for each in pruner.summary()["blocks"]) and parameters(small) == lowest
    with torch.no_grad():
        assert relative_error(first(small(fresh)), first(model(fresh))) < 1e-5
    save(small, tmp_path / "small.pt")
    assert torch.equal(first(load(build().eval(), tmp_path / "small.pt")(fresh)), first(small(fresh)))
    first(small.train()(fresh)).square().sum().backward()
    assert next(small.parameters()).grad.isfinite().all()


def test_a_whole_block_leaves_no_op_behind():
    model = torchvision_resnet().eval()
    small = prune(model, images(1), [images(8)], keep_macs=0.99, **BLOCKS)
    removed = [module for module in small.modules() if type(module).__name__ == "Removed"]
    values = torch.rand(2)
    assert removed and all(module(values) is values for module in removed)


@pytest.mark.parametrize("target", [{"keep_macs": 0.8}, {"keep_params": 0.8}, {"sparsity": 0.2}], ids=str)
def test_the_block_that_matters_least_goes(target, device):
    model = residual_net().to(device)
    with torch.no_grad():
        for tensor in model[3][1].parameters():
            tensor *= 1e-3
    small, x = prune(model, images(1), [images(32)], **target, **BLOCKS), images(4).to(device)
    assert [parameters(part) > 0 for part in small[1:5]] == [True, True, False, True]
    assert relative_error(small(x), model(x)) < 5e-3 and macs(small, x) < 0.8 * macs(model, x)


def test_an_op_in_place_between_modules_leaves_the_input_alone():
    def forward(net, x):
        x = net.stem(x)
        return net.out(x + net.second(F.relu(net.first(x), inplace=True)) + 0 * x)

    model = Net(forward, stem=conv(3, 8), first=conv(8, 8), second=conv(8, 8), out=conv(8, 2))
    pruner = Pruner(model, images(1), keep_macs=0.5, **BLOCKS)
    pruner.step(1.0, calibration=[images(8)])
    assert relative_error(pruner.shrink()(x := images(2)), model(x)) < 1e-6


def test_what_cannot_go_is_named():
    def forward(net, x):
        x = net.kept(net.free(net.stem(x)))
        x = x + net.shared(x)
        x = x + F.avg_pool2d(net.up(x), 2)
        return net.shared(x)

    plain = {"shared": conv(8, 8), "up": nn.ConvTranspose2d(8, 8, 2, 2)}
    model = Net(forward, stem=conv(3, 8), free=Plus(conv(8, 8)), kept=Plus(conv(8, 8)), **plain)
    pruner = Pruner(model, images(1), keep_macs=0.9, ignore=["kept"], **BLOCKS)
    assert [each["name"] for each in pruner.summary()["blocks"]] == ["free"]
    assert "ignore" in pruner.protected["kept (block)"] and "elsewhere" in pruner.protected["shared (block)"]
    assert "no longer runs" in pruner.protected["up (block)"]
    with pytest.raises(ValueError, match=r"out of reach.*keep_macs=0\.7926"):
        Pruner(model, images(1), keep_macs=0.5, ignore=["kept"], **BLOCKS)


def test_without_calibration_nothing_changes():
    model = residual_net()
    state, pruner = copy.deepcopy(model.state_dict()), Pruner(model, images(1), keep_macs=0.5, dimensions="all")
    for attempt in (lambda: pruner.step(1.0), lambda: prune(model, images(1), keep_macs=0.5, dimensions="all")):
        with pytest.raises(ValueError, match="blocks, resolution, upsampling needs calibration"):
            attempt()
    assert same_state(model, state) and pruner.progress == 0


def without_its_block(model):
    pruner = Pruner(model.eval(), images(1), keep_macs=0.7, **BLOCKS)
    pruner.step(1.0, calibration=[images(8)])
    small, x = pruner.shrink(), images(2)
    assert relative_error(small(x), model(x)) < 1e-6 and macs(small, x) < 0.7 * macs(model, x)
    return small


@pytest.mark.parametrize("writer", [nn.ReLU(inplace=True), nn.Dropout(inplace=True)], ids=str)
def test_an_op_in_place_after_a_removed_block_leaves_it_trainable(writer, tmp_path):
    def build():
        return nn.Sequential(block(3, 8), Plus(conv(8, 8)), nn.Flatten(2), writer, nn.Conv1d(8, 2, 1))

    save(without_its_block(build()), tmp_path / "small.pt")
    small = load(build(), tmp_path / "small.pt")
    small.train()(images(2)).sum().backward()
    assert small[0][0].weight.grad.any()


def test_a_block_under_weight_norm_goes():
    normed = nn.utils.parametrizations.weight_norm
    without_its_block(nn.Sequential(conv(3, 8), Plus(normed(conv(8, 8)), nn.ReLU(), normed(conv(8, 8))), conv(8, 2)))


def test_a_block_with_two_names_goes_under_both(tmp_path):
    def build():
        part = Plus(conv(8, 8))
        return Net(lambda net, x: net.body(x), part=part, body=nn.Sequential(conv(3, 8), part, conv(8, 2)))

    save(small := without_its_block(build()), tmp_path / "small.pt")
    assert torch.equal(load(build(), tmp_path / "small.pt")(x := images(1)), small(x))


def test_a_block_that_runs_from_a_plain_list_stays():
    listed = Plus(conv(8, 8))
    parts = {"stem": conv(3, 8), "free": Plus(conv(8, 8)), "listed": listed, "plain": [listed]}
    model = Net(lambda net, x: net.plain[0](net.free(net.stem(x))), **parts)
    pruner = Pruner(model, images(1), keep_params=0.9, **BLOCKS)
    assert [each["name"] for each in pruner.summary()["blocks"]] == ["free"]
    assert "plain list" in pruner.protected["listed (block)"]


def test_a_model_with_a_removed_block_still_traces_symbolically():
    small, x = without_its_block(nn.Sequential(conv(3, 8), Plus(conv(8, 8)), conv(8, 2))), images(1)
    assert torch.equal(torch.fx.symbolic_trace(small)(x), small(x))


def test_a_branch_that_hands_its_input_on_through_inner_skips_stays():
    """With zeros for weights, such a branch adds its input once more, and is not the same as no branch."""
    group = Plus(Plus(conv(8, 8)), Plus(conv(8, 8)))
    model = nn.Sequential(conv(3, 8), Plus(group, conv(8, 8)), conv(8, 2))
    pruner = Pruner(model, images(1), keep_macs=0.9, **BLOCKS)
    assert [each["name"] for each in pruner.summary()["blocks"]] == ["1.0.0", "1.0.1", "1"]
    assert "differs" in pruner.protected["1.0 (block)"]
