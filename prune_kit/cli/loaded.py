"""The model that a command works on, with its example input and its data."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from prune_kit.calibration.batches import Batches
from prune_kit.cli.config import CONFIGS, import_path, load_file, trainer_precision
from prune_kit.cli.feeding import Feed, new_trainer
from prune_kit.cli.origins import (
    CLASSIFIER,
    HUB_MODEL,
    TORCHVISION,
    Spec,
    instantiate,
    is_image_folder,
    is_text_file,
    no_builtin_model,
    parse_section,
    recorded_classes,
    recorded_specs,
)
from prune_kit.cli.pairing import fit_to_data
from prune_kit.model.copying import plain_copy, scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.naming import named_modules, nearest
from prune_kit.model.nested import tensors_in
from prune_kit.model.samples import mapped
from prune_kit.recipes import HubModel, ImageClassifier, ImageFolder, TextFile
from prune_kit.recipes.hub import hub_card, is_hub_model, is_image_classifier, lasting_name
from prune_kit.recipes.networks import class_names, torchvision_model
from prune_kit.reporting.answers import Words
from prune_kit.storage.models import load
from prune_kit.storage.paths import is_file, is_folder
from prune_kit.storage.reading import read

_INPUT_ERRORS = (RuntimeError, AssertionError, ValueError, IndexError)
_PRECISIONS = {"float32": "32-true", "float16": "16-true", "bfloat16": "bf16-true"}
_WEIGHTS = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")


class LoadedModel:
    """The model.

    Args:
        model: A torchvision name, a timm or Hugging Face name or folder, an import path, a config or a saved file.
        data: A folder of images, a text file, or a LightningDataModule's class path. By default, the model's own.
        weights: A file to load into the model, or the name of pretrained torchvision weights, such as DEFAULT.
        init_args: Arguments of the model's class or function, such as '{num_classes: 10}'.
        module: The submodule to work on.
        input_shape: The example input's shape, such as '[1,3,224,224]'. By default the model's own, or the data's.
        device: Where to run the model, such as cuda.
        dtype: The type to cast the model to.
        channels_last: Use the channels_last layout.
    """

    def __init__(
        self,
        model: str,
        data: Spec | None = None,
        weights: str | None = None,
        init_args: dict[str, Any] | None = None,
        module: str | None = None,
        input_shape: list[int] | None = None,
        device: str = "cpu",
        dtype: Literal["float32", "float16", "bfloat16"] | None = None,
        channels_last: bool = False,
    ) -> None:
        if input_shape is not None and min(input_shape, default=0) < 1:
            raise ValueError(f"input_shape must hold positive sizes; got {input_shape}.")
        self.specs = _find_specs(model)
        self.specs["data"] = data or self.specs.get("data")
        spec = self.specs["model"]
        assert spec is not None
        spec["init_args"] = {**spec.get("init_args", {}), **(init_args or {})}
        file = model if _is_weights_file(model) else None
        if weights is not None and (_is_weights_file(weights) or is_folder(weights)):
            file = weights
        elif weights is not None:
            spec["init_args"]["weights"] = weights
        arguments, is_config = spec["init_args"], model.lower().endswith(CONFIGS)
        if data and is_image_folder(data) and input_shape and not data["init_args"].get("image_size"):
            data["init_args"]["image_size"] = tuple(input_shape[-2:])
        classes = recorded_classes(read(file)) if file and is_file(file) else None
        fit_to_data(spec, self.specs["data"], new_head=is_config and not classes, needs_labels=False, known=classes)
        has_names = spec["class_path"] == CLASSIFIER and bool(arguments.get("classes"))
        self.is_paired = has_names or (is_config and not data)
        """Whether the data's classes are known to be the model's: one config names both, or the names have matched."""
        self.precision = _PRECISIONS[dtype] if dtype else trainer_precision(model) if is_config else None
        if not data and (named := self.specs["data"]) and is_image_folder(named) and input_shape:
            # Set late, since the old size chose the model's stem.
            named["init_args"]["image_size"] = tuple(input_shape[-2:])
        self.whole = _build(spec)
        from_hub = spec["class_path"] in (CLASSIFIER, HUB_MODEL) and is_hub_model(arguments.get("arch", ""))
        self.arch: str | None = arguments["arch"] if from_hub else None
        self._has_weights = bool(file or from_hub or arguments.get("weights") or arguments.get("pretrained"))
        if isinstance(self.whole, LightningModule):
            self.whole.configure_model()
        if file is not None:
            load(self.whole, file)
        self.device = _usable(device)
        self.whole.to(self.device, getattr(torch, dtype) if dtype else None).eval()
        own = str(next(self.whole.parameters(), torch.empty(0)).dtype).removeprefix("torch.")
        self.precision = self.precision or _PRECISIONS.get(own)
        self.layout = torch.channels_last if channels_last else torch.preserve_format
        self.whole.to(memory_format=self.layout)
        # A hub model's layers keep their own names, though a recipe is around it.
        is_wrapped = isinstance(self.whole, HubModel) or (from_hub and not is_config)
        modules = named_modules(self.whole.get_submodule("network") if is_wrapped else self.whole)
        if module and module not in modules:
            raise ValueError(f"The model has no submodule {module!r}. Nearest: {nearest(module, modules)}.")
        self.network = modules[module or ""]
        self.example = self._find_example(input_shape)

    @cached_property
    def data(self) -> LightningDataModule | None:
        spec = self.specs["data"]
        return spec and instantiate(LightningDataModule, spec)  # type: ignore[return-value]

    def has_loader(self, name: str) -> bool:
        source = self.data or self.whole
        if isinstance(source, ImageFolder) and not source.classes:
            return name == "train_dataloader"
        return isinstance(source, LightningDataModule | LightningModule) and is_overridden(name, source)

    @cached_property
    def feed(self) -> Feed:
        name = next(name for name, module in named_modules(self.whole).items() if module is self.network)
        return Feed(self.whole, name, self.data, new_trainer(self.device, self.precision, max_epochs=-1))

    def example_to_cut(self) -> Example:
        """The example, with what training_step shows of the model. It reads the data, so only a cut asks for it."""
        if not isinstance(self.whole, ImageClassifier | HubModel):
            with suppress(FileNotFoundError):  # a cut that needs the data reports this later
                return self.feed.example(self.example) if self.has_loader("train_dataloader") else self.example
        return self.example

    def batches(self, count: int | None, options: Mapping[str, Any]) -> Batches:
        """The training data as a cut with these options divides it, for judging a network by its task."""
        task, effort = options.get("task"), options.get("effort", "normal")
        return Batches(self.feed.calls(count), self.example, scratch_copy(self.network), task, effort)

    def words(self) -> Words:
        """The names of the model's classes and the text of its tokens, as far as they are known."""
        text = self.data.line_of if isinstance(self.data, TextFile) else None
        if isinstance(self.whole, HubModel):
            return Words(self.whole.class_names(), text)
        model, data = self.specs["model"] or {}, self.specs["data"] or {}
        own = model["init_args"]
        arch = own.get("arch") if model["class_path"] == CLASSIFIER else model["class_path"].removeprefix(TORCHVISION)
        names = own.get("classes") if model["class_path"] == CLASSIFIER else None
        names = names or (data["init_args"].get("classes") if data and is_image_folder(data) else None)
        return Words(dict(enumerate(names or class_names(arch, own.get("weights")))).get, text)

    def _find_example(self, shape: list[int] | None) -> Example:
        own, example = getattr(self.whole, "example_input_array", None), None
        if shape is None and own is not None:
            example = Example.of(None, own) if isinstance(own, Mapping) else Example.of(own)
        elif isinstance(self.whole, HubModel):
            has_lines = self.whole.takes_text and self.data and not shape  # their length decides the speed
            example = None if has_lines else self.whole.example(shape)
        elif shape:
            example = Example.of(torch.randn(shape))
        elif isinstance(self.whole, ImageClassifier):
            example = Example.of(torch.randn(1, *self.whole.image_shape))
        if example is None and self.has_loader("train_dataloader"):
            example = self.feed.example(None)
        example = mapped(
            example or Example.of(torch.randn(1, 3, 224, 224)),
            lambda tensor: tensor.to(memory_format=self.layout) if tensor.ndim == 4 else tensor,
        )
        try:
            example.run(plain_copy(self.network))
        except _INPUT_ERRORS as error:
            if self._takes_tokens():
                raise ValueError(
                    "The model takes token ids. Give it --data, such as a text file with --data.tokenizer, and no "
                    "input shape."
                ) from error
            shapes = [list(tensor.shape) for tensor in tensors_in((example.args, example.kwargs))]
            hint = (
                "Choose a submodule with --module." if isinstance(error, NotImplementedError) else "Set --input_shape."
            )
            raise ValueError(f"The model can't run on inputs of shape {shapes}: {error}\n{hint}") from error
        return example

    def _takes_tokens(self) -> bool:
        if not any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in self.network.modules()):
            return False
        try:
            Example.of(torch.zeros(1, 4, dtype=torch.long)).run(plain_copy(self.network))
        except _INPUT_ERRORS:
            return False
        return True

    def note_if_untrained(self) -> None:
        if not self._has_weights:
            print("The model's weights are as its constructor made them. Load trained ones with --weights.")

    def whole_with(self, network: nn.Module) -> nn.Module:
        return plain_copy(self.whole, {id(self.network): network})


def _is_weights_file(name: str) -> bool:
    path = Path(name).expanduser()
    return path.suffix.lower() not in CONFIGS and (path.suffix.lower() in _WEIGHTS or is_file(name))


def _find_specs(model: str) -> dict[str, Spec | None]:
    path = Path(model).expanduser()
    if path.suffix.lower() in CONFIGS:
        config = load_file(path)
        spec = parse_section("model", config.get("model")).as_dict()
        has_data = config.get("data") or spec["class_path"] == CLASSIFIER
        return {"model": spec, "data": parse_section("data", config.get("data")).as_dict() if has_data else None}
    if _is_weights_file(model):
        specs = recorded_specs(read(model))
        if "model" not in specs:
            raise ValueError(
                f"{no_builtin_model(model)} Give the run's config or the model's import path, with --weights {model}."
            )
        data = specs.get("data")
        if data and is_image_folder(data) and not is_folder(data["init_args"]["root"]):
            del specs["data"]  # the file has moved away from its images, and most commands need none
        if data and is_text_file(data) and not is_file(data["init_args"]["path"]):
            del specs["data"]
        return {**specs}
    if is_hub_model(model) and not is_image_classifier(model):
        return {"model": {"class_path": HUB_MODEL, "init_args": {"arch": lasting_name(model)}}}
    if is_hub_model(model):
        arguments = {"arch": lasting_name(model), "num_classes": len(hub_card(model).labels) or None}
        return {"model": {"class_path": CLASSIFIER, "init_args": arguments}}
    if os.sep in model:
        raise FileNotFoundError(
            f"{model} is neither a config, a checkpoint, a saved model nor a folder with a config.json."
        )
    return {"model": {"class_path": model if "." in model else TORCHVISION + model}}


def _build(spec: Spec) -> nn.Module:
    path, arguments = spec["class_path"], spec["init_args"]
    if path.startswith(TORCHVISION) and (name := path.rpartition(".")[2]).islower():
        return torchvision_model(name, **arguments)
    builder = import_path(path)
    if isinstance(builder, type) and issubclass(builder, LightningModule):
        return instantiate(LightningModule, spec)
    model = builder(**arguments)
    if not isinstance(model, nn.Module):
        raise TypeError(f"{path} gave a {type(model).__name__}, not a torch.nn.Module.")
    return model


def _usable(device: str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition(". ")[0]  # PyTorch goes on to list every backend
        raise ValueError(f"The device {device!r} can't be used: {cause}") from error
