"""Writing a Hugging Face model as a folder, with its tokenizer or image processor."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from prune_kit.compat.huggingface import pretrained_models
from prune_kit.recipes import ImageClassifier
from prune_kit.recipes.hub import find_hub_model, is_hub_model, takes_text
from prune_kit.recipes.sentences import pooling_files
from prune_kit.storage.paths import is_local


def check_folder(whole: nn.Module, path: str) -> None:
    """Check the output folder before the work starts. A folder may hold anything, so none is ever replaced."""
    if len(_outermost(whole)) != 1:
        raise ValueError(f"{path} names a folder, and only a model from transformers is written as one. Give a file.")
    if not is_local(path):
        raise ValueError(f"A model's folder must be on this machine; got {path}.")
    if (folder := Path(path).expanduser()).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{path} exists already. Give the name of a new folder, or of an empty one.")


def write_folder(whole: nn.Module, arch: str | None, path: str) -> None:
    """Write a Hugging Face folder, with the tokenizer or image processor of the original model `arch`."""
    (model,), target = _outermost(whole), Path(path).expanduser().resolve()
    if isinstance(whole, ImageClassifier) and whole.classes and len(whole.classes) == model.config.num_labels:
        model.config.id2label = dict(enumerate(whole.classes))
        model.config.label2id = {name: number for number, name in enumerate(whole.classes)}
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".writing-") as parent:
        model.save_pretrained(folder := Path(parent, target.name))
        if arch and is_hub_model(arch):
            _write_preprocessing(arch, folder)
        os.rename(folder, target)


def _write_preprocessing(arch: str, folder: Path) -> None:
    import transformers

    source, _ = find_hub_model(arch)
    if takes_text(arch):
        transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False).save_pretrained(folder)
        for name, contents in pooling_files(arch).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(contents, indent=2), encoding="utf-8")
    elif not Path(source).is_dir() or list(Path(source).glob("*processor_config.json")):
        transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False).save_pretrained(folder)


def _outermost(whole: nn.Module) -> list[Any]:
    found = list(pretrained_models(whole).values())
    return [model for model in found if not any(other is not model and model in other.modules() for other in found)]
