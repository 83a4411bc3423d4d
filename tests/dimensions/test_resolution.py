import copy
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

from prune_kit import Pruner, load, prune, save
from tests.dimensions.models import Locator, UNet, smooth, spots
from tests.dimensions.test_blocks import (
    TINY,
    first,
    hugging_face_resnet,
    hugging_face_vit,
    images,
    timm_resnet,
    timm_vit,
    torchvision_vit,
)
from tests.helpers import Net, conv, macs, relative_error, small_cnn

pytestmark = pytest.mark.filterwarnings("ignore:Pruning changed the model a lot")
RESIZE = {"keep_macs": 0.7, "dimensions": ["resolution"], "recover": 0}
MODELS = {
    "torchvision cnn": lambda: torchvision.models.squeezenet1_1(num_classes=5),
    "timm cnn": timm_resnet,
    "hugging face cnn": hugging_face_resnet,
    "torchvision vit": torchvision_vit,
    "timm vit": timm_vit,
    "timm vit with registers": lambda: timm_vit(reg_tokens=2, no_embed_class=True),
    "timm vit of any size": lambda: timm_vit(dynamic_img_size=True),
    "hugging face vit": hugging_face_vit,
    "clip": lambda: transformers.CLIPVisionModelWithProjection(
        transformers.CLIPVisionConfig(image_size=32, patch_size=8, **TINY)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_same_input_gives_the_same_shape_for_less(name, tmp_path):
    model, x = MODELS[name]().eval(), images(3)
    if name == "clip":  # which also returns its tokens, whose number would change
        model = Net(lambda net, x: net.clip(x).image_embeds, clip=model)
    fresh = copy.deepcopy(model)
    pruner = Pruner(model, images(2), **RESIZE)
    pruner.step(1.0, calibration=[images(8)])
    small, size = pruner.shrink(), pruner.summary()["resolution"]["kept"]
    assert type(small) is type(fresh) and first(small(x)).shape == first(fresh(x)).shape
    assert macs(small, x) <= 0.7 * macs(fresh, x) and size[0] < 32
    assert torch.equal(first(small(x)), first(small(F.interpolate(x, size, mode="bilinear"))))
    assert torch.equal(first(small(x)), first(model(x)))
    save(small, tmp_path / "small.pt")
    assert torch.equal(first(load(fresh, tmp_path / "small.pt")(x)), first(small(x)))


def test_position_embeddings_are_resampled_as_timm_does():
    model, x = timm_vit().eval(), images(3)
    small = prune(model, x, [images(8)], **RESIZE)
    table = timm.layers.resample_abs_pos_embed(model.pos_embed, [3, 3], antialias=False)
    model.set_input_size(24)
    model.pos_embed.data = table
    assert relative_error(small(x), model(F.interpolate(x, 24, mode="bilinear"))) < 1e-3


def test_keywords_other_sizes_pickling_and_a_second_cut():
    model = hugging_face_resnet().eval()
    data = [{"pixel_values": images(8), "labels": torch.zeros(8)}]
    small = prune(model, None, data, example_kwargs={"pixel_values": images(1)}, **RESIZE)
    x = torch.randn(1, 3, 64, 128)
    assert macs(small, x) < 0.75 * macs(model, x)
    assert torch.equal(pickle.loads(pickle.dumps(small))(pixel_values=x).logits, small(x).logits)
    smaller = prune(small, images(1), [images(8)], **RESIZE)
    assert macs(smaller, images(1)) <= 0.49 * macs(model, images(1))
    assert sum(len(module._forward_pre_hooks) for module in smaller.modules()) == 1


def two_layers(forward):
    return Net(lambda net, x: forward(lambda y: net.b(net.a(y)), x), a=conv(3, 8), b=conv(8, 8))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda net, x: net(x).flatten(1), "change shape.*no plain grid"),
        (lambda net, x: net(x).flatten(1).topk(4).indices, "measured in pixels, as boxes are"),
        (lambda net, x: net(F.interpolate(x, 16)), "saves nothing"),
        (lambda net, x: net(x).view(len(x), 8, 1024).mean(2), "no longer runs"),
    ],
)
def test_where_outputs_cannot_be_brought_back_it_says_why(forward, reason):
    with pytest.raises(ValueError, match=f"(?s)nothing to prune.*resolution: .*({reason})"):
        Pruner(two_layers(forward), images(2), **RESIZE)


def test_the_other_dimensions_are_still_cut():
    model = two_layers(lambda net, x: net(x).flatten(1))
    pruner = Pruner(model, x := images(1), keep_macs=0.5, dimensions="all", recover=0)
    dense = macs(model, x)
    pruner.step(1.0, calibration=[images(8)])
    assert "change shape" in pruner.protected["resolution"] and "no branch" in pruner.protected["blocks"]
    assert macs(pruner.shrink(), x) <= 0.5 * dense


def resized(model, data, **options):
    pruner = Pruner(copy.deepcopy(model.eval()), data(2), **RESIZE | options)
    pruner.step(1.0, calibration=[data(4)])
    return pruner.shrink(), pruner.summary()["resolution"]["kept"]


def test_a_map_is_enlarged_again_and_a_decoder_gets_multiples_of_its_stride():
    small, size = resized(dense := UNet("module"), smooth, keep_macs=0.5)
    x = smooth(2)
    by_hand = F.interpolate(dense(F.interpolate(x, size, mode="bilinear")), 32, mode="bilinear")
    assert relative_error(small(x), by_hand) < 1e-6
    for height, width in [(4, 8), (28, 36), (44, 100)]:
        x = smooth(1, height, width)
        assert small(x).shape == dense(x).shape
    assert macs(small, x) < 0.6 * macs(dense, x)


@pytest.mark.parametrize(
    "last",
    [
        nn.Conv2d(8, 2, 3, 2, 1),
        nn.Conv2d(8, 2, 4, 4),
        nn.Conv2d(8, 2, 3),
        nn.ConvTranspose2d(8, 2, 2, 2),
        nn.Sequential(conv(8, 2, stride=4), nn.Upsample(scale_factor=4)),
        nn.Sequential(nn.MaxPool2d(4), nn.ConvTranspose2d(8, 2, 4, 4)),
        Net(lambda net, x: net.a(x).permute(0, 2, 3, 1), a=conv(8, 2)),
        Net(lambda net, x: net.a(x)[:, 0], a=conv(8, 2)),
        Net(lambda net, x: net.a(x).flatten(2).mT, a=conv(8, 2, stride=2)),
    ],
    ids=[
        "rounded up",
        "rounded down",
        "border",
        "doubled",
        "up to a stride",
        "down to a stride",
        "channels last",
        "no channels",
        "tokens",
    ],
)
def test_a_map_has_the_dense_models_shape_at_any_size(last):
    small, _ = resized(dense := nn.Sequential(conv(3, 8), last), smooth)
    for height, width in [(32, 32), (33, 47), (50, 21)]:
        assert small(x := smooth(1, height, width)).shape == dense(x).shape and macs(small, x) < 0.8 * macs(dense, x)


@pytest.mark.parametrize(
    "answer",
    [
        lambda x, y, h, w: torch.stack([x, y], 1),
        lambda x, y, h, w: torch.stack([x / w, y / h], 1),
        lambda x, y, h, w: {"boxes": torch.stack([y - h * 0.1, x - w * 0.1, y + h * 0.1, x + w * 0.1, x / w], 1)},
    ],
    ids=["pixels", "relative", "boxes and a score"],
)
def test_coordinates_stay_in_the_callers_pixels(answer):
    small, _ = resized(dense := Locator(answer), spots, keep_macs=0.5)
    for x in (spots(4), spots(4, 70, 45)):
        assert relative_error(small(x), dense(x)) < 0.02 and macs(small, x) < 0.55 * macs(dense, x)


def test_a_pixel_mask_follows_the_image():
    model = Net(lambda net, x, mask: net.b(net.a(x) * mask[:, None]), a=conv(3, 8), b=conv(8, 2, 1, bias=False))
    inputs = smooth(2), torch.arange(32).expand(2, 32, 32) < 16
    small = prune(model, inputs, [inputs], **RESIZE)
    assert macs(small, *inputs) < 0.7 * macs(model, *inputs)
    assert small(*inputs)[..., :14].all() and not small(*inputs)[..., 18:].any()


def test_a_detr_keeps_its_boxes_and_the_shapes_of_all_its_outputs():
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {f"{side}_{key}": 1 for side in ("encoder", "decoder") for key in ("layers", "ffn_dim", "attention_heads")}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=8, num_queries=3, **sizes)
    small, size = resized(dense := transformers.DetrForObjectDetection(config), smooth)
    x, mask = smooth(2), torch.ones(2, 32, 32, dtype=torch.long)
    torch.testing.assert_close(small(x, mask).pred_boxes, dense(F.interpolate(x, size, mode="bilinear")).pred_boxes)
    inputs = {"pixel_values": smooth(1, 45, 70), "pixel_mask": torch.ones(1, 45, 70, dtype=torch.long)}
    assert [one.shape for one in small(**inputs).values()] == [one.shape for one in dense(**inputs).values()]


def dinov2():
    return transformers.Dinov2ForImageClassification(transformers.Dinov2Config(image_size=32, patch_size=8, **TINY))


@pytest.mark.parametrize("build", [lambda: timm_vit(dynamic_img_size=True), dinov2])
def test_a_vit_of_any_size_still_takes_any_number_of_patches(build):
    small, _ = resized(build(), images)
    assert all(first(small(smooth(1, side))).shape == first(small(images(1))).shape for side in (8, 40, 56))


def test_boxes_from_anchors_are_not_taken_for_features():
    """At half the size, each level has the grid of another, so only their order shows that they have changed."""

    def forward(net, x):
        maps = [net.a(x)]
        maps += [F.max_pool2d(maps[0], 2), F.adaptive_avg_pool2d(maps[0], 8)]
        centres = [torch.arange(one.shape[3]).float().mean() for one in maps]
        return net.b(maps[0]).mean((2, 3)) * 0.01 + centres[0]

    small, _ = resized(dense := Net(forward, a=conv(3, 8), b=conv(8, 2)), images, keep_macs=0.5)
    assert relative_error(small(x := images(2)), dense(x)) < 0.03


def test_a_text_towers_positions_stay_though_they_are_as_many_as_the_patches():
    def forward(net, x, text):
        return net.vit(x), net.text(text + net.positions).mean(1)

    model = Net(forward, vit=timm_vit(), text=nn.Linear(4, 4), positions=nn.Parameter(torch.randn(1, 16, 4))).eval()
    inputs = images(4), torch.randn(4, 16, 4)
    small = prune(model, inputs, [inputs], **RESIZE)
    assert torch.equal(small.positions, model.positions) and small.vit.pos_embed.shape != model.vit.pos_embed.shape


def test_both_images_of_a_pair_are_resized():
    model = Net(lambda net, x, y: net.tower(x) - net.tower(y), tower=small_cnn(8)).eval()
    pair = images(4), images(4)
    small = prune(model, pair, [pair], **RESIZE)
    assert not small(pair[0], pair[0]).any() and macs(small, *pair) <= 0.7 * macs(model, *pair)


def test_bytes_are_resized_once_the_model_has_made_floats_of_them():
    model = Net(lambda net, x: net.tower(x / 255), tower=small_cnn(8)).eval()
    x = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    assert macs(prune(model, x, [x], **RESIZE), x) <= 0.7 * macs(model, x)
