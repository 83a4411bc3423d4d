"""Loads timm and Hugging Face models, by hub name or local folder. Remote code is never run."""

import copy
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from prune_kit.compat.extras import require
from prune_kit.model.errors import first_line
from prune_kit.recipes.images import scale_pixels
from prune_kit.storage.pretrained.loading import from_pretrained
from prune_kit.storage.pretrained.record import read_record

Transform = Callable[[Any], Tensor]


@dataclass(frozen=True)
class Card:
    """What a model was trained on. `prepare` is its whole preprocessing, and `normalise` the part after the crop."""

    image_shape: tuple[int, int, int]
    labels: list[list[str]]  # each class's names
    prepare: Transform | None
    normalise: Transform | None
    takes_tensors: bool = False  # if not, an image of more than 8 bits must be rounded first


def is_hub_model(name: str) -> bool:
    path = Path(name).expanduser()
    return (path / "config.json").is_file() or (not path.exists() and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)))


def lasting_name(name: str) -> str:
    """The model's name in a form that still works when a saved file is opened from another folder."""
    return str(folder.resolve()) if (folder := Path(name).expanduser()).is_dir() else name


def is_image_classifier(name: str) -> bool:
    config = find_hub_model(name)[1]
    return _is_timms(config) or bool(_transformers_labels(config))


def takes_text(name: str) -> bool:
    config = find_hub_model(name)[1]
    with loading(name):
        return not _is_timms(config) and _main_input(config) == "input_ids"


def hub_model(name: str, num_classes: int | None, unused: str | None = None) -> nn.Module:
    """Load a pretrained model, with a new head if `num_classes` differs from its own.

    Weights whose names start with `unused` may be missing.
    """
    source, config = find_hub_model(name)
    with loading(name):
        if _is_timms(config):
            import timm

            prefix = "local-dir" if Path(source).is_dir() else "hf-hub"
            return timm.create_model(f"{prefix}:{source}", pretrained=True, num_classes=num_classes)
        return _transformers_model(source, config, num_classes, unused)


def hub_card(name: str) -> Card:
    source, config = find_hub_model(name)
    with loading(name):
        return _timm_card(config) if _is_timms(config) else _transformers_card(source, config)


def find_hub_model(name: str) -> tuple[str, dict[str, Any]]:
    """The name as the libraries take it, and its config.json."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        source, file = str(folder), folder / "config.json"
    else:
        if find_spec("huggingface_hub") is None:
            require("timm" if name.startswith("timm/") else "huggingface", name)
        from huggingface_hub import hf_hub_download

        try:
            source, file = name, Path(hf_hub_download(name, "config.json"))
        except Exception as error:  # the HTTP client's errors share no base class with the hub's
            raise FileNotFoundError(
                f"{name} is no local file or folder, and the Hugging Face Hub gave no model ({first_line(error)})."
            ) from error
    with loading(name):
        config = dict(json.loads(file.read_bytes()))
    require("timm" if _is_timms(config) else "huggingface", name)
    return source, config


def _is_timms(config: dict[str, Any]) -> bool:
    return "architecture" in config


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a config or a file of weights can be wrong in any way
        raise ValueError(f"{name} can't be loaded. {first_line(error)}") from error


def _timm_card(config: dict[str, Any]) -> Card:
    from timm import data

    own = config.get("pretrained_cfg", config)
    settings = data.resolve_data_config(pretrained_cfg=own | {"input_size": _timm_input_size(config, own)})
    count = config.get("num_classes", own.get("num_classes", 0))
    names = config.get("label_names") or own.get("label_names") or own.get("labels") or ()
    if isinstance(names, dict):  # by number, and it may leave some out
        names = [names.get(str(label), str(label)) for label in range(max(count, max(map(int, names)) + 1))]
    labels = [[str(name)] for name in names]
    if not labels and (subset := data.infer_imagenet_subset({"num_classes": count})):
        info = data.ImageNetInfo(subset)
        labels = [[synset, *info.label_name_to_description(synset).split(", ")] for synset in info.label_names()]
    prepare = data.create_transform(**settings)
    normalise = type(prepare)(prepare.transforms[-2:])
    return Card(tuple(settings["input_size"]), labels or [[str(label)] for label in range(count)], prepare, normalise)


def _timm_input_size(config: dict[str, Any], own: dict[str, Any]) -> tuple[int, ...]:
    """Older exports kept the base model's `input_size`, so the arguments that the model was built with come first."""
    arguments = config.get("model_args") or {}
    channels, *size = own.get("input_size") or (3, 224, 224)
    is_free = arguments.get("dynamic_img_size") or arguments.get("strict_img_size") is False
    if (side := arguments.get("img_size")) and own.get("fixed_input_size") and not is_free:
        size = side if isinstance(side, list) else [side, side]
    return (arguments.get("in_chans") or channels, *size)


def _transformers_class(config: dict[str, Any]) -> Any:
    import transformers

    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers has no model of the type {config.get('model_type')!r}, and prune_kit runs no remote code."
        )
    kind = getattr(transformers, (config.get("architectures") or [""])[0], None)
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else transformers.AutoModel


def _main_input(config: dict[str, Any]) -> str:
    import transformers

    if (kind := _transformers_class(config)) is transformers.AutoModel:
        kind = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[config["model_type"]]]
    name = (kind[0] if isinstance(kind, tuple) else kind).main_input_name
    needs_more = "ConditionalGeneration" in str(kind) or "vision_config" in config
    if name not in ("pixel_values", "input_ids") or (name == "input_ids" and needs_more):
        raise ValueError(
            f"It takes {name if name != 'input_ids' else 'more than one text'}, and the command can feed it only an "
            "image or a line of text. In Python, prune_kit.prune(model, inputs, batches, ...) takes any input."
        )
    return name


def _transformers_model(source: str, config: dict[str, Any], num_classes: int | None, unused: str | None) -> nn.Module:
    import transformers

    kind = saved_kind = _transformers_class(config)
    # A config can name an attention kernel to fetch from the hub.
    options: dict[str, Any] = {"trust_remote_code": False, "attn_implementation": None, "dtype": torch.float32}
    if num_classes is not None and num_classes != len(_transformers_labels(config)):
        if _main_input(config) != "pixel_values":
            raise ValueError(
                "It takes text, and fit trains only image classifiers. Give it to prune or search with a text file as "
                "--data, or train it in your own LightningModule with PruningCallback."
            )
        kind = transformers.AutoModelForImageClassification
        options["num_labels"] = num_classes
    if Path(source).is_dir() and read_record(source) and "num_labels" not in options:
        return from_pretrained(source, attn_implementation=None).float()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its report on the new head, which is checked below
    try:
        model, report = kind.from_pretrained(source, ignore_mismatched_sizes=True, output_loading_info=True, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
    fresh = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    fresh = [key for key in fresh if not (unused and key.startswith(unused))]
    if "num_labels" in options:
        # Weights that the saved model never had count as part of the new head, even a pooler in the backbone.
        with torch.device("meta"):
            saved = getattr(saved_kind, "from_config", saved_kind)(copy.deepcopy(model.config))
        backbone = {f"{model.base_model_prefix}.{key}" for key in saved.base_model.state_dict()}
        fresh = [key for key in fresh if key in backbone]
    if fresh:
        raise ValueError(
            f"Its weights don't fit its config ({fresh[0]}). If it is pruned, name the original, and add --weights."
        )
    return model


def _transformers_labels(config: dict[str, Any]) -> list[list[str]]:
    if "ImageClassification" not in str(config.get("architectures")):
        return []
    # A config leaves out its default, which is two unnamed classes.
    names = config.get("id2label") or dict.fromkeys("01", "")
    return [[name, *name.split(", ")] if (name := names[key]) else [key] for key in sorted(names, key=int)]


def _transformers_card(source: str, config: dict[str, Any]) -> Card:
    import transformers

    if _main_input(config) != "pixel_values":
        raise ValueError("It takes text, not images. Give prune, search or export a text file as --data.")
    labels = _transformers_labels(config)
    if Path(source).is_dir() and not list(Path(source).glob("*processor_config.json")):
        # Classifiers and their backbones nearly all follow ImageNet. For any other head, that would be a guess.
        is_guess = not labels and "For" in str(config.get("architectures"))
        manner = "only scaled from 0 to 1" if is_guess else "prepared as for ImageNet"
        warnings.warn(f"{source} has no preprocessor_config.json, so images are {manner}.", stacklevel=1)
        size = config.get("image_size") or 224
        height, width = (size, size) if isinstance(size, int) else size
        shape = config.get("num_channels", 3), height, width
        return Card(shape, labels, None, scale_pixels if is_guess else None, takes_tensors=is_guess)
    prepare = partial(_process, transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False))
    channels, height, width = prepare(Image.new("L" if config.get("num_channels") == 1 else "RGB", (64, 64))).shape
    return Card((channels, height, width), labels, prepare, partial(prepare, do_resize=False, do_center_crop=False))


def _process(processor: Any, image: Image.Image, **options: Any) -> Tensor:
    return processor(image, return_tensors="pt", **options)["pixel_values"][0]
