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
from tests.helpers import Net, conv, macs, relative_error, small_cnn
from tests.planning.test_blocks import (
    TINY,
    first,
    hugging_face_resnet,
    hugging_face_vit,
    images,
    timm_resnet,
    timm_vit,
    torchvision_vit,
)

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
    assert macs(smaller, images(1)) <= 0.49 * macs(model, images(1)) and len(smaller._forward_pre_hooks) == 1


def boxes(net, x):
    scores = net.a(x).flatten()
    return scores.topk(4).indices % x.shape[-1]


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda net, x: net.a(x), "a map, such as a mask"),
        (lambda net, x: net.a(x).flatten(1), "change shape"),
        (boxes, "as boxes are"),
        (lambda net, x: net.a(F.interpolate(x, 16)).mean((2, 3)), "saves nothing"),
        (lambda net, x: net.a(x).view(-1, 8, 1024).mean(2), "no longer runs|change shape"),
    ],
)
def test_where_outputs_would_change_it_says_why(forward, reason):
    with pytest.raises(ValueError, match=f"(?s)nothing to prune.*resolution: .*({reason})"):
        Pruner(Net(forward, a=conv(3, 8)), images(2), **RESIZE)


def test_the_other_dimensions_are_still_cut():
    model = nn.Sequential(*small_cnn(16)[:3], conv(32, 2)).eval()
    pruner = Pruner(model, images(1), keep_macs=0.5, dimensions="all", recover=0)
    pruner.step(1.0, calibration=[images(8)])
    assert "mask" in pruner.protected["resolution"] and "no branch" in pruner.protected["blocks"]
    assert macs(pruner.shrink(), x := images(1)) <= 0.5 * macs(model, x)


def test_both_images_of_a_pair_are_resized():
    model = Net(lambda net, x, y: net.tower(x) - net.tower(y), tower=small_cnn(8)).eval()
    pair = images(4), images(4)
    small = prune(model, pair, [pair], **RESIZE)
    assert not small(pair[0], pair[0]).any() and macs(small, *pair) <= 0.7 * macs(model, *pair)


def test_bytes_are_resized_once_the_model_has_made_floats_of_them():
    model = Net(lambda net, x: net.tower(x / 255), tower=small_cnn(8)).eval()
    x = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    assert macs(prune(model, x, [x], **RESIZE), x) <= 0.7 * macs(model, x)
