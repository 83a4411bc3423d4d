"""Models and data, ready for the `prune-kit` command or a Trainer of your own."""

from prune_kit.recipes.classifier import ImageClassifier
from prune_kit.recipes.folder import ImageFolder
from prune_kit.recipes.hub_model import HubModel
from prune_kit.recipes.in_memory import CIFAR10, CIFAR100, Digits, FashionMNIST
from prune_kit.recipes.text import TextFile

__all__ = ["CIFAR10", "CIFAR100", "Digits", "FashionMNIST", "HubModel", "ImageClassifier", "ImageFolder", "TextFile"]
