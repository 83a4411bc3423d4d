"""Where a model and its data come from: a config, which may import code, or a checkpoint, which may not."""

import inspect
import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import torchvision
from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn

from prune_kit import recipes
from prune_kit.cli.config import Parser
from prune_kit.recipes.hub import is_hub_model
from prune_kit.storage.models import saved_state, write

CLASSIFIER = "prune_kit.recipes.ImageClassifier"
FOLDER = "prune_kit.recipes.ImageFolder"
HUB_MODEL = "prune_kit.recipes.HubModel"
TEXT_FILE = "prune_kit.recipes.TextFile"
DEFAULTS = {"model": {"class_path": CLASSIFIER}, "data": {"class_path": "prune_kit.recipes.Digits"}}
TORCHVISION = "torchvision.models."

_RECIPES = {f"prune_kit.recipes.{name}": getattr(recipes, name) for name in recipes.__all__}
# Lightning's own keys, so that checkpoints and our saved files are read alike.
_KEYS = {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}

Spec = dict[str, Any]
"""{"class_path": ..., "init_args": {...}}"""


def recorded_specs(contents: Mapping[str, Any]) -> dict[str, Spec]:
    """The model and data that a file names, as far as they are our recipes or torchvision's models."""
    specs = {}
    for part, key in _KEYS.items():
        recorded = contents.get(key) or {}
        path = str(recorded.get("_class_path"))
        arguments = {
            name: str(value) if isinstance(value, PurePath) else value
            for name, value in recorded.items()
            if not str(name).startswith("_")
        }
        if path == CLASSIFIER:  # up to 0.2.0, every torchvision model was trained on ImageNet's preprocessing
            arguments.setdefault("weights_preprocessing", False)
        if path in _RECIPES:
            known = inspect.signature(_RECIPES[path]).parameters.keys() - {"download"}
            specs[part] = {"class_path": path, "init_args": {k: v for k, v in arguments.items() if k in known}}
        elif part == "model" and path in [TORCHVISION + name for name in torchvision.models.list_models()]:
            specs[part] = {"class_path": path, "init_args": arguments}
    return specs


def recorded_classes(contents: Mapping[str, Any]) -> list[str] | None:
    """The names of the classes, by number, that the file's model has learnt. A pretrained head has its own."""
    model, data = (recorded_specs(contents).get(part, {}).get("init_args", {}) for part in _KEYS)
    is_pretrained = model.get("weights") or is_hub_model(str(model.get("arch")))
    names = model.get("classes") or (None if is_pretrained else data.get("classes"))
    return list(names) if names else None


def no_builtin_model(path: str) -> str:
    return f"{path} names no built-in model, and a checkpoint is never allowed to import code."


def save_with_origin(model: nn.Module, specs: Mapping[str, Spec | None], path: str | os.PathLike[str]) -> None:
    """`prune_kit.save`, plus what the other commands need to rebuild a built-in model and data."""
    contents = saved_state(model)
    for part, spec in specs.items():
        if spec and (spec["class_path"] in _RECIPES or spec["class_path"].startswith(TORCHVISION)):
            defaults = {"weights_preprocessing": True} if spec["class_path"] == CLASSIFIER else {}
            contents[_KEYS[part]] = {"_class_path": spec["class_path"], **defaults, **spec.get("init_args", {})}
    write(contents, path)


def parse_section(key: str, value: Any = None) -> Namespace:
    """Check a config's `model` or `data` section, and spell it out in full."""
    parser = _spec_parser(LightningModule if key == "model" else LightningDataModule, key)
    parser.set_defaults(**{key: DEFAULTS[key]})
    return parser.parse_object({key: value or DEFAULTS[key]})[key]


def instantiate(base: type, spec: Spec) -> Any:
    parser = _spec_parser(base, "spec")
    return parser.instantiate(parser.parse_object({"spec": spec})).spec


def _spec_parser(base: type, key: str) -> Parser:
    parser = Parser()
    parser.add_argument(f"--{key}", type=base, sub_configs=True)
    return parser


def is_image_folder(data: Spec | Namespace) -> bool:
    return data["class_path"] in (FOLDER, "prune_kit.recipes.folder.ImageFolder")


def is_text_file(data: Spec | Namespace) -> bool:
    return data["class_path"] in (TEXT_FILE, "prune_kit.recipes.text.TextFile")
