"""Image folders as people have them."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from prune_kit.recipes import ImageFolder
from prune_kit.recipes.labels import match_classes
from tests.recipes.samples import write_images, write_timm, write_transformers

pytestmark = pytest.mark.filterwarnings("error:Left out")


def opened(root, stage="fit", **options):
    data = ImageFolder(root=str(root), **{"image_size": 8, "batch_size": 1, "num_workers": 0} | options)
    data.setup(stage)
    return data


@pytest.mark.parametrize(
    "names",
    [
        ("Train", "VAL", "Test"),
        ("training_set", "Validation", "testing"),
        ("archive/photos/train", "archive/photos/dev", "archive/photos/test"),
        ("seg_train/seg_train", "valid2", "seg_test/seg_test"),
    ],
)
def test_splits_in_any_spelling_and_inside_wrapping_folders(tmp_path, names):
    for count, name in enumerate(names, 1):
        write_images(tmp_path / name, count=count)
    data = opened(tmp_path, "test")
    assert data.classes == ["blue", "red"]
    assert [len(loader) for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())] == [
        2,
        4,
        6,
    ]


def test_a_class_may_be_called_train(tmp_path):
    (write_images(tmp_path / "inner") / "red").rename(tmp_path / "inner/train")
    assert opened(tmp_path).classes == ["blue", "train"]


@pytest.mark.parametrize(
    ("names", "cause"), [(("train", "valid", "Validation"), "could be the val folder"), (("val", "test"), "no train")]
)
def test_unclear_splits_are_refused(tmp_path, names, cause):
    for name in names:
        write_images(tmp_path / name, count=1)
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        opened(tmp_path)


def test_every_image_is_read_or_named(tmp_path):
    red = write_images(tmp_path / "train", count=1) / "red"
    for name in ("a.jfif", "b.gif", "c.TGA", "no_suffix"):
        Image.new("RGB", (9, 9)).save(red / name, None if "." in name else "jpeg")
    (red / "notes.txt").write_text("not an image")
    assert len(opened(tmp_path).train_dataloader()) == 5
    (red / "phone.heic").write_bytes(b"unknown to Pillow")
    Image.new("RGB", (9, 9)).save(red.parent / "loose.png")
    write_images(tmp_path / "more")
    with pytest.warns(UserWarning) as said:
        opened(tmp_path)
    assert all(name in str(warning.message) for name, warning in zip(("more", "loose", "heic"), said, strict=True))


@pytest.mark.parametrize(
    ("dtype", "white", "name"),
    [("uint16", 65535, "a.png"), (">u2", 65535, "a.tif"), ("int32", 65535, "a.tif"), ("float32", 1, "a.tif")],
)
def test_deep_images_keep_their_shades(tmp_path, dtype, white, name):
    Image.fromarray(np.full((9, 9), 0.01 * white).astype(dtype)).save(tmp_path / name)
    ((image, _),) = opened(tmp_path, classes=[]).calibration_dataloader()
    assert image[0, 0] * 0.229 + 0.485 == pytest.approx(0.01, abs=2e-5)


def test_floats_with_no_known_range_are_refused(tmp_path):
    Image.fromarray(np.full((9, 9), -1000, "float32")).save(tmp_path / "scan.tif")
    with pytest.raises(ValueError, match=r"scan\.tif holds values from -1000"):
        list(opened(tmp_path, classes=[]).calibration_dataloader())


def test_a_hub_models_images_are_prepared_as_its_library_does(tmp_path):
    (tmp_path / "photos").mkdir()
    image = Image.fromarray(torch.randint(256, (40, 60, 3), dtype=torch.uint8).numpy())
    image.save(tmp_path / "photos/a.png")
    settings = timm.data.resolve_model_data_config(write_timm(tmp_path / "timm"))
    write_transformers(tmp_path / "vit")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "vit")
    expected = {"timm": timm.data.create_transform(**settings)(image)[None]}
    expected["vit"] = processor(image, return_tensors="pt").pixel_values
    for name, wanted in expected.items():
        options = {"classes": [], "preprocessing": str(tmp_path / name)}
        ((found, _),) = opened(tmp_path / "photos", image_size=None, **options).calibration_dataloader()
        assert torch.equal(found, wanted)
        ((found, _),) = opened(tmp_path / "photos", image_size=20, **options).calibration_dataloader()
        assert found.shape == (1, 3, 20, 20)
        torch.testing.assert_close(found.mean((2, 3)), wanted.mean((2, 3)), atol=0.1, rtol=0)


def test_a_model_of_grey_images_gets_them(tmp_path):
    model = timm.create_model(
        "test_resnet", pretrained_cfg_overlay={"input_size": (1, 8, 8), "mean": (0,), "std": (1,)}
    )
    timm.models.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    data = opened(write_images(tmp_path / "photos", ["gray"]), preprocessing=str(tmp_path / "model"))
    torch.testing.assert_close(next(iter(data.val_dataloader()))[0], torch.full((1, 1, 8, 8), 128 / 255))


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["Sea_Lion", "n3"], ["Sea_Lion", "n2", "n3"]),
        (["a", "b", "c"], ["a", "b", "c"]),
        (["0", "10", "9"], ["0", "9", "10"]),
        (["crane"], None),
        (["a", "b", "sea lion"], None),
    ],
)
def test_folders_are_matched_to_a_models_labels(folders, expected):
    assert match_classes([["n1", "sea lion"], ["n2", "crane"], ["n3", "crane"]], folders) == expected


@pytest.mark.parametrize("size", [(16, 64), (64, 16)])
def test_an_oblong_crop_keeps_most_of_a_photo_of_its_shape(tmp_path, size):
    (tmp_path / "ramp").mkdir()
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8), (64, 256))
    for name in "ab":
        Image.fromarray(ramp if size[1] > size[0] else ramp.T).save(tmp_path / "ramp" / f"{name}.png")
    data = opened(tmp_path, image_size=size)
    (trained_on, _), (scored, _) = (next(iter(each)) for each in (data.train_dataloader(), data.val_dataloader()))
    assert trained_on.shape[1:] == scored.shape[1:] == data.image_shape == (3, *size)
    assert (scored[0, 0].max() - scored[0, 0].min()) * 0.229 == pytest.approx(0.875, abs=0.03)
    with pytest.raises(ValueError, match="at least 1"):
        opened(tmp_path, image_size=(size[0], 0))
