"""ImageNet classifiers, scored on 1,300 validation images from VeriSilicon/acuity-dataset (for research only).

Calibration is on the 2,000 photos of ajschumacher/imagen and EliSchwartz/imagenet-sample-images.
"""

import torch
from torch import Tensor, nn
from torchvision.transforms import v2

from benchmarks.pretrained import pretrained
from benchmarks.subjects.classifier import ImageClassifier
from benchmarks.subjects.images import CENTRE_CROP, Normalised, photos_in, read_images


class ImageNet(ImageClassifier):
    name: str  # in pretrained.MODELS

    def dense(self) -> nn.Module:
        return pretrained(self.name, self.folder)

    def samples(self) -> Normalised:
        folders = self.path("ajschumacher/imagen", "imagen"), self.path("EliSchwartz/imagenet-sample-images")
        paths = [path for folder in folders for path in photos_in(folder)]
        return Normalised(read_images(paths, CENTRE_CROP), self.name)

    def labelled(self, split: str) -> tuple[Normalised, Tensor]:
        if split != "test":
            raise ValueError("ImageNet has no validation split here: the other photos may be training images.")
        listing = self.path("VeriSilicon/acuity-dataset", "ILSVRC2012_VAL_SET/dataset.txt")
        names, labels = zip(*(line.split(",") for line in listing.read_text().splitlines()))
        images = read_images([listing.parent / name for name in names], v2.CenterCrop(224))
        return Normalised(images, self.name), torch.tensor(list(map(int, labels)))


class ResNet50(ImageNet):
    name = "resnet50"


class ViTB(ImageNet):
    name = "vit_b"
