"""ImageNet classifiers with their published weights, as timm models."""

import re
from functools import cache
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from benchmarks import hub

# The hub's repository, timm's architecture, and the mean and deviation of each colour.
MODELS = {
    "resnet50": ("timm/resnet50.a1_in1k", "resnet50", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "vit_b": ("google/vit-base-patch16-224", "vit_base_patch16_224", (0.5,) * 3, (0.5,) * 3),
}
TIMM_NAMES = {
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.attention\.query": "attn.qkv",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
    "classifier": "head",
}


def pretrained(name: str, folder: Path | None) -> nn.Module:
    """In eval mode on the CPU. `folder` is the data folder, which may hold a copy of the weights."""
    repository, architecture, *_ = MODELS[name]
    weights = hub.weights(repository, folder)
    model = timm.create_model(architecture)
    model.load_state_dict(as_timm_vit(weights) if "vit.layernorm.weight" in weights else weights)
    return model.eval()


def as_timm_vit(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, values in weights.items():
        if ".key." in name or ".value." in name:
            continue
        if ".query." in name:
            values = torch.cat([weights[name.replace("query", part)] for part in ("query", "key", "value")])
        for theirs, ours in TIMM_NAMES.items():
            name = re.sub(theirs, ours, name.removeprefix("vit."))
        renamed[name] = values
    return renamed


@cache  # a copy to a GPU in each training step would make the host wait for it
def colour_statistics(name: str, device: torch.device) -> list[Tensor]:
    return [torch.tensor(values, device=device).view(3, 1, 1) for values in MODELS[name][2:]]


def normalised(images: Tensor, name: str) -> Tensor:
    mean, deviation = colour_statistics(name, images.device)
    return (images / 255 - mean) / deviation
