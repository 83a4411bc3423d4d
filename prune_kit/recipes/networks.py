"""Build a model by name, and fit its ends to a data set."""

import inspect
from difflib import get_close_matches

import torch
import torchvision
from torch import nn
from torchvision.transforms import v2

from prune_kit.recipes.hub import Card, hub_card, hub_model, is_hub_model
from prune_kit.recipes.images import scale_pixels

IMAGE_SHAPE = (3, 224, 224)  # where neither the weights nor the user give one


def check_name(name: str, known: list[str], what: str) -> None:
    if name not in known:
        nearest = get_close_matches(name.lower(), known, cutoff=0.5)
        hint = f"Did you mean {', '.join(nearest)}?" if nearest else "See torchvision.models.list_models()."
        raise ValueError(f"{name!r} is not {what}. {hint}")


def torchvision_model(name: str, weights: str | None = None, **kwargs: object) -> nn.Module:
    """Any torchvision model. Nothing is downloaded unless `weights` names a pretrained set."""
    check_name(name, torchvision.models.list_models(), "a torchvision model")
    available = torchvision.models.get_model_weights(name).__members__
    if weights is not None and weights not in available:
        raise ValueError(f"{name} has no weights called {weights!r}. Choose from {', '.join(available)}.")
    builder = torchvision.models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        kwargs.setdefault("weights_backbone", None)
    return builder(weights=weights, **kwargs)


def pretrained_labels(arch: str, weights: str | None) -> list[list[str]] | None:
    """The names of each class that the pretrained weights know, or None where there are no such weights."""
    if is_hub_model(arch):
        return hub_card(arch).labels
    if arch not in torchvision.models.list_models(torchvision.models):
        return None
    known = torchvision.models.get_model_weights(arch).__members__
    return [[name] for name in known[weights].meta["categories"]] if weights in known else None


def class_names(arch: str, weights: str | None) -> list[str]:
    """Readable class names of a pretrained model of any task. An ImageNet class has a WordNet ID before its words."""
    if is_hub_model(arch):
        return [next((name for name in names if not name[1:].isdecimal()), names[0]) for names in hub_card(arch).labels]
    known = torchvision.models.get_model_weights(arch).__members__ if arch in torchvision.models.list_models() else {}
    return list(known[weights].meta.get("categories", ())) if weights in known else []


def preprocessing_of(arch: str, weights: str | None) -> str | None:
    """The name under which `card_of` finds what a pretrained model was trained on, or None for any other model."""
    if is_hub_model(arch):
        return arch
    if arch not in torchvision.models.list_models():
        return None
    known = torchvision.models.get_model_weights(arch).__members__
    # Segmentation models take ImageNet's preprocessing, and the other kinds take no single image.
    kinds = (torchvision.models, torchvision.models.detection, torchvision.models.quantization)
    is_known = weights in known and any(arch in torchvision.models.list_models(kind) for kind in kinds)
    return str(known[weights]) if is_known else None


def card_of(name: str) -> Card:
    """For a hub model, or for torchvision weights such as ResNet50_Weights.IMAGENET1K_V2. "none" only scales."""
    if name == "none":
        return Card(IMAGE_SHAPE, [], None, scale_pixels, takes_tensors=True)
    if is_hub_model(name) or "_Weights." not in name:
        return hub_card(name)
    prepare = torchvision.models.get_weight(name).transforms()
    if not hasattr(prepare, "crop_size"):  # a detector resizes and normalises by itself
        return Card(IMAGE_SHAPE, [], None, prepare, takes_tensors=True)
    scale = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(prepare.mean, prepare.std)]
    return Card((3, prepare.crop_size[0], prepare.crop_size[0]), [], prepare, v2.Compose(scale), takes_tensors=True)


def classifier_network(
    arch: str, weights: str | None, num_classes: int | None, channels: int, small_stem: bool
) -> nn.Module:
    if is_hub_model(arch):
        if weights not in (None, "DEFAULT"):
            raise ValueError(f"{arch} brings its own weights, so it takes none called {weights!r}.")
        network = hub_model(arch, num_classes)
        if small_stem or channels != hub_card(arch).image_shape[0]:
            _replace_stem(network, channels, small_stem, trained=True)
        return network
    check_name(
        arch,
        torchvision.models.list_models(torchvision.models),
        "a torchvision classifier, nor a folder with a config.json",
    )
    if weights is None:
        network = torchvision_model(arch, None, num_classes=num_classes or 1000)
    else:
        network = torchvision_model(arch, weights)
        _replace_heads(network, len(pretrained_labels(arch, weights) or ()), num_classes or 1000)
    _replace_stem(network, channels, small_stem, trained=weights is not None)
    return network


def _replace_heads(network: nn.Module, old_classes: int, new_classes: int) -> None:
    if old_classes == new_classes:
        return
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Linear) and layer.out_features == old_classes:
            network.set_submodule(name, nn.Linear(layer.in_features, new_classes))
        elif isinstance(layer, nn.Conv2d) and layer.out_channels == old_classes:
            network.set_submodule(name, nn.Conv2d(layer.in_channels, new_classes, 1))


def _replace_stem(network: nn.Module, channels: int, small: bool, trained: bool) -> None:
    layers = [pair for pair in network.named_modules() if isinstance(pair[1], nn.Conv2d | nn.MaxPool2d)]
    stem = layers[0][1]
    assert isinstance(stem, nn.Conv2d)
    weight = stem.weight.detach()
    if channels != stem.in_channels:
        # A grey image gets the response that its RGB copy had.
        weight = weight.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
        for module in network.modules():  # some check their input against a number of their own
            if vars(module).get("num_channels") == stem.in_channels:
                vars(module)["num_channels"] = channels
        stem.in_channels = channels
    # A stem that cuts the image into patches sets the token count, so it keeps its stride.
    if small and stem.stride != stem.kernel_size:
        margin = (stem.kernel_size[0] - 3) // 2
        weight = weight[..., margin : margin + 3, margin : margin + 3]
        stem.kernel_size, stem.stride, stem.padding = (3, 3), (1, 1), (1, 1)
        name, following = layers[1]
        if isinstance(following, nn.MaxPool2d):
            network.set_submodule(name, nn.Identity())
    reshaped, stem.weight = weight.shape != stem.weight.shape, nn.Parameter(weight.contiguous())
    if reshaped and not trained:  # the old shape's initial values are too small, and make training unstable
        stem.reset_parameters()
