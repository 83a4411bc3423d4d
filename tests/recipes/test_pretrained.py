"""A pretrained model gets the images, the class names and the head that it expects."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision.models import get_model_weights

from prune_kit.cli.origins import CLASSIFIER, FOLDER, recorded_specs, save_with_origin
from prune_kit.cli.pairing import fit_to_data
from prune_kit.recipes import ImageFolder
from prune_kit.recipes.hub import hub_card, hub_model
from prune_kit.recipes.images import open_image
from tests.recipes.samples import write_images


def folder_for(model, root):
    data = {"class_path": FOLDER, "init_args": {"root": str(root), "num_workers": 0, "batch_size": 1}}
    fit_to_data(model, data, new_head=True, needs_labels=False)
    (folder := ImageFolder(**data["init_args"])).setup("fit")
    return folder


@pytest.mark.parametrize("in_classifier", [False, True])
@pytest.mark.parametrize("arch", ["efficientnet_v2_l", "resnet50", "swin_v2_t"])
def test_torchvision_weights_bring_their_preprocessing(arch, in_classifier, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8))
    image.save(tmp_path / "a.png")
    model = {"class_path": f"torchvision.models.{arch}", "init_args": {"weights": "DEFAULT"}}
    if in_classifier:
        model = {"class_path": CLASSIFIER, "init_args": {"arch": arch, "weights": "DEFAULT"}}
    folder, expected = folder_for(model, tmp_path), get_model_weights(arch).DEFAULT.transforms()(image)
    assert torch.equal(next(iter(folder.calibration_dataloader()))[0][0], expected)
    assert next(iter(folder.train_dataloader()))[0][0].shape == expected.shape


def test_a_detector_gets_images_that_are_not_normalised(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png")
    model = {"class_path": "torchvision.models.ssd300_vgg16", "init_args": {"weights": "DEFAULT"}}
    images, _ = next(iter(folder_for(model, tmp_path).calibration_dataloader()))
    assert images.mean((0, 2, 3)).tolist() == [1, 0, 0]


def test_a_model_from_0_2_0_keeps_the_preprocessing_that_it_was_trained_on(tmp_path):
    arguments, photos = {"arch": "efficientnet_v2_l", "weights": "DEFAULT"}, write_images(tmp_path / "photos", count=10)
    old = {"hyper_parameters": {"_class_path": CLASSIFIER, **arguments}}
    save_with_origin(torch.nn.ReLU(), {"model": {"class_path": CLASSIFIER, "init_args": arguments}}, tmp_path / "a.pt")
    assert folder_for(recorded_specs(old)["model"], photos).image_shape == (3, 224, 224)
    assert folder_for(recorded_specs(torch.load(tmp_path / "a.pt"))["model"], photos).image_shape == (3, 480, 480)


def test_timm_class_names_by_number_and_the_size_in_model_args(tmp_path):
    arguments = {"img_size": [32, 48], "in_chans": 1, "depth": 1}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=11, **arguments)
    timm.models.save_for_hf(model, tmp_path, {"label_names": {10: "cat", 2: "dog"}}, arguments, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["pretrained_cfg"]["input_size"] = [3, 224, 224]  # as older releases of timm left it
    (tmp_path / "config.json").write_text(json.dumps(config))
    card = hub_card(str(tmp_path))
    assert (len(card.labels), card.labels[2], card.labels[10]) == (11, ["dog"], ["cat"])
    assert card.image_shape == (1, 32, 48)


def test_a_new_head_may_add_to_the_backbone_but_not_replace_it(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BeitConfig(**sizes, image_size=16, use_mask_token=True, vocab_size=4)
    (saved := transformers.BeitForMaskedImageModeling(config)).save_pretrained(tmp_path)
    model = hub_model(str(tmp_path), 3)
    assert model.classifier.out_features == 3
    assert torch.equal(model.beit.embeddings.cls_token, saved.beit.embeddings.cls_token)
    config.num_hidden_layers = 2
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="weights don't fit"):
        hub_model(str(tmp_path), 3)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_stands_out_from_its_transparent_background(mode, ink, tmp_path):
    pixels = np.full((4, 4, 4), ink, np.uint8)
    pixels[..., 3] = 255 * np.eye(4)
    Image.fromarray(pixels).convert(mode).save(tmp_path / "ink.png")
    shades = np.array(open_image(tmp_path / "ink.png"))[..., 0]
    assert np.array_equal(shades, np.where(np.eye(4), ink, 255 - ink))
