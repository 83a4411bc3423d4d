"""Make a model and its data agree: on the image's shape, its preprocessing, and each class's number."""

import warnings
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule

from prune_kit.cli.origins import CLASSIFIER, HUB_MODEL, TORCHVISION, Spec, instantiate, is_image_folder, is_text_file
from prune_kit.recipes.data import existing_folder
from prune_kit.recipes.hub import is_hub_model, lasting_name, takes_text
from prune_kit.recipes.labels import match_classes
from prune_kit.recipes.layout import Layout
from prune_kit.recipes.networks import preprocessing_of, pretrained_labels


def fit_to_data(
    model: Spec | Namespace,
    data: Spec | Namespace | None,
    *,
    new_head: bool,
    needs_labels: bool = True,
    known: list[str] | None = None,
) -> None:
    """Fill in the settings that the model or the data leaves open from the other, and check that they agree.

    With `new_head`, the data may bring classes of its own. `known` are the classes that a file of weights names.
    """
    arguments: Any = model.get("init_args")
    if model["class_path"] in (CLASSIFIER, HUB_MODEL) and (arch := arguments.get("arch")) and is_hub_model(arch):
        arguments["arch"] = lasting_name(arch)
    if model["class_path"] == CLASSIFIER and known and not arguments.get("classes"):
        arguments["classes"] = known
    if data is None:
        return
    if model["class_path"] == HUB_MODEL:
        _fit_to_hub_model(arguments, data)
    elif is_text_file(data) and model["class_path"].startswith((CLASSIFIER, TORCHVISION)):
        raise ValueError(f"{data['init_args']['path']} is a file, and this model needs a folder of images as --data.")
    elif is_image_folder(data):
        _fit_folder(model, data["init_args"], new_head, needs_labels, known)
    if model["class_path"] != CLASSIFIER:
        return
    source = _built(data)
    classes, shape = (getattr(source, key, None) for key in ("num_classes", "image_shape"))
    for key, value in (("num_classes", classes or None), ("image_shape", shape)):
        if arguments.get(key) is None:
            arguments[key] = value
    if classes and arguments["num_classes"] < classes:
        raise ValueError(f"The model has num_classes={arguments['num_classes']}, but the data has {classes} classes.")
    if shape and arguments["image_shape"][0] != shape[0]:
        raise ValueError(f"The model has image_shape={arguments['image_shape']}, but the data has {shape}.")


def _built(data: Spec | Namespace) -> Any:
    return instantiate(LightningDataModule, data.as_dict() if isinstance(data, Namespace) else data)


def _fit_to_hub_model(model: Any, data: Spec | Namespace) -> None:
    if not (is_text_file(data) or is_image_folder(data)):
        return
    arch, own = model["arch"], data["init_args"]
    if (is_text := takes_text(arch)) != is_text_file(data):
        raise ValueError(
            f"{arch} needs {'a text file of one example a line' if is_text else 'a folder of images'} as --data."
        )
    if is_text:
        own["tokenizer"] = own.get("tokenizer") or arch
        return
    own["classes"], own["preprocessing"] = [], own.get("preprocessing") or arch
    if own.get("image_size") is None and (shape := model.get("image_shape")):
        own["image_size"] = tuple(shape[-2:])
    model["image_shape"] = _built(data).image_shape


def _fit_folder(
    model: Spec | Namespace, folder: Any, new_head: bool, needs_labels: bool, known: list[str] | None
) -> None:
    path, own = model["class_path"], model["init_args"]
    arch = own.get("arch", "") if path == CLASSIFIER else path.removeprefix(TORCHVISION)
    if path == CLASSIFIER or (path.startswith(TORCHVISION) and not folder.get("preprocessing")):
        weights = own.get("weights") if own.get("weights_preprocessing", True) else None
        folder["preprocessing"] = preprocessing_of(arch, weights)
    if path == CLASSIFIER and folder.get("image_size") is None and (shape := own.get("image_shape")):
        folder["image_size"] = tuple(shape[-2:])
    if not (found := Layout(existing_folder(folder["root"])).classes):
        folder["classes"] = None if needs_labels else []
        return

    labels = pretrained_labels(arch, own.get("weights"))
    saved = own.get("classes") if path == CLASSIFIER else known
    keeps_head = labels is not None and (own.get("num_classes") or len(found if new_head else labels)) == len(labels)
    if saved:
        classes = saved if set(found) <= set(saved) else None
    elif set(found) <= set(folder.get("classes") or ()):
        classes = folder["classes"]
    elif keeps_head:
        classes = match_classes(labels or [], found)
    else:  # with no class names, there must be one folder for each output
        count = own.get("num_classes") if path == CLASSIFIER and not new_head else None
        classes = found if count in (None, len(found)) else None
    if classes is None:
        strange = [name for name in found if name not in (saved or match_classes(labels or [], [name]) or ())]
        problem = f"The model has no class called {[*strange, *found][0]!r}, as {folder['root']} has"
        if needs_labels and not new_head:
            raise ValueError(f"{problem}. Name the folders as the model names its classes, or train it with fit.")
        outcome = "its outputs are given to this folder's classes" if new_head else "the labels are not used"
        warnings.warn(f"{problem}, so {outcome}.", stacklevel=1)
        classes = found if new_head else []
    folder["classes"] = classes
    if path == CLASSIFIER and classes and (new_head or not keeps_head):  # a pretrained head has names of its own
        own["classes"] = classes
