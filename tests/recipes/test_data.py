import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image

from prune_kit.recipes import CIFAR10, CIFAR100, Digits, FashionMNIST, ImageFolder
from prune_kit.recipes.in_memory import shift_and_flip
from tests.recipes.samples import write_fashion, write_images


def everything(loader):
    return [torch.cat(part) for part in zip(*loader)]


def test_augmentation_gives_every_shift_and_mirror_and_nothing_else(device):
    image = torch.randint(1, 255, (3, 5, 6), dtype=torch.uint8)
    padded = F.pad(image, [1] * 4)
    crops = [padded[:, row : row + 5, column : column + 6] for row in range(3) for column in range(3)]
    expected = {tuple(view.flatten().tolist()) for crop in crops for view in (crop, crop.flip(2))}
    moved = shift_and_flip(image.to(device).expand(400, -1, -1, -1), 1, True, torch.Generator(device).manual_seed(0))
    assert {tuple(view.flatten().tolist()) for view in moved} == expected


def test_digits_parts_share_no_image():
    data = Digits(batch_size=1)
    data.setup("fit")
    data.setup("test")
    parts = [
        everything(loader)[0] for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    ]
    images = torch.cat(parts)
    assert len(images) == len(images.unique(dim=0)) == 1797
    assert images.mean().item() == pytest.approx(0, abs=0.01)
    assert images.std().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("subfolder", ["", "FashionMNIST/raw"])
def test_fashion_mnist_reads_the_four_files(tmp_path, subfolder):
    write_fashion(tmp_path / subfolder)
    data = FashionMNIST(root=str(tmp_path), batch_size=16, image_size=14)
    data.prepare_data()
    data.setup("test")
    images, labels = everything(data.test_dataloader())
    expected = (torch.arange(1, 41) / 255 - 0.286) / 0.353
    torch.testing.assert_close(images, expected.view(40, 1, 1, 1).expand(40, 1, 14, 14))
    assert labels.tolist() == [index % 10 for index in range(40)]


def test_training_batches_depend_on_the_epoch_alone(tmp_path):
    data = FashionMNIST(root=str(write_fashion(tmp_path)), batch_size=8)
    data.setup("fit")

    def epoch(number):
        loader = data.train_dataloader()
        loader.sampler.set_epoch(number)
        return everything(loader)[0]

    assert torch.equal(epoch(3), epoch(3))
    assert not torch.equal(epoch(3), epoch(4))


def test_missing_and_damaged_fashion_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        FashionMNIST(root=str(tmp_path / "nowhere")).setup("fit")
    with pytest.raises(FileNotFoundError, match="has no train-images"):
        FashionMNIST(root=str(tmp_path)).setup("fit")
    path = write_fashion(tmp_path) / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"train-images-idx3-ubyte\.gz is damaged"):
        FashionMNIST(root=str(tmp_path)).setup("fit")


@pytest.mark.parametrize("kind", [CIFAR10, CIFAR100])
def test_cifar_keeps_planes_and_labels(tmp_path, monkeypatch, kind):
    data = kind(root=str(tmp_path))
    with pytest.raises(FileNotFoundError, match="download: true"):
        data.setup("test")

    source = getattr(torchvision.datasets, kind.__name__)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 3072), dtype=np.uint8)
    folder = tmp_path / source.base_folder
    folder.mkdir()
    (folder / source.test_list[0][0]).write_bytes(pickle.dumps({"data": pixels, "labels": [2, 0, 1]}))
    (folder / source.meta["filename"]).write_bytes(pickle.dumps({source.meta["key"]: ["a", "b", "c"]}))
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    data.setup("test")
    images, labels = everything(data.test_dataloader())
    expected = torchvision.transforms.Normalize(kind.mean, kind.std)(torch.tensor(pixels).view(3, 3, 32, 32) / 255)
    torch.testing.assert_close(images, expected)
    assert labels.tolist() == [2, 0, 1]


def test_image_folder_holds_out_validation_images_and_skips_clutter(tmp_path):
    write_images(tmp_path, count=5)
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / "red" / "._0.png").write_bytes(b"macOS resource fork")
    (tmp_path / "red" / "Thumbs.db").write_bytes(b"")
    Image.new("L", (9, 9)).save(tmp_path / "red" / "GREY.JPG")
    data = ImageFolder(root=str(tmp_path), batch_size=1, image_size=8, val_fraction=0.3, num_workers=0)
    data.setup("fit")
    assert data.num_classes == 2
    assert everything(data.train_dataloader())[0].shape == (8, 3, 8, 8)
    assert len(everything(data.val_dataloader())[0]) == 3


def test_image_folder_numbers_classes_by_the_training_folder(tmp_path):
    write_images(tmp_path / "train")
    write_images(tmp_path / "val", ["red"])
    write_images(tmp_path / "test", ["green"])
    data = ImageFolder(root=str(tmp_path), image_size=8, num_workers=0)
    data.setup("fit")
    assert everything(data.val_dataloader())[1].tolist() == [1] * 4
    with pytest.raises(ValueError, match="lacks: green"):
        data.setup("test")
