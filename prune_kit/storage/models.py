"""Saving a pruned model, and loading one from such a file or from a Lightning checkpoint."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.model.copying import Model
from prune_kit.model.errors import first_line
from prune_kit.model.naming import is_within, named_modules, named_tensors, plain_name, relative_name
from prune_kit.model.rollback import Rollback
from prune_kit.storage.atomic import atomic_write
from prune_kit.storage.cuts import conv_groups, following_numbers, misfit, unknown_groups
from prune_kit.storage.paths import PathLike, is_folder
from prune_kit.storage.pretrained.saving import take_over_saving
from prune_kit.storage.pretrained.weights import is_built_as_cut, under_own_keys
from prune_kit.storage.reading import read, with_no_record
from prune_kit.storage.records import earlier_cut, impossible_edit
from prune_kit.storage.safetensor import SUFFIX, write_safetensors
from prune_kit.storage.state import FORMAT_VERSION, saved_state
from prune_kit.surgery.edits import Replace, SetAttribute
from prune_kit.surgery.modules import dense_keys
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.record import is_record
from prune_kit.surgery.tensors import laid_out_like, replace_tensors

CALLBACK_KEY = "PruningCallback"
_TABLES = ("state_dict", "other_buffers", "dense_shapes")


def check_format(state: Mapping[str, Any], source: str) -> None:
    version = state.get("format_version")
    if not isinstance(version, int):
        raise ValueError(f"{source} was not written by prune_kit: it has no format version.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format version {version}, which is newer than the {FORMAT_VERSION} that this prune_kit "
            "reads. Upgrade prune-kit."
        )


def save(model: nn.Module, path: PathLike) -> None:
    """Write a model so that `load` can rebuild it. A failed write leaves any older file in place.

    Args:
        model: The model, pruned or not.
        path: A file name, or any URL that fsspec knows. A name that ends in .safetensors gets that format.

    Raises:
        TypeError: If `model` is no module.
        OSError: If the file can't be written.

    Example:
        >>> import prune_kit, torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
        >>> prune_kit.save(model, "model.pt")
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"save takes the model first and then the path; got a {type(model).__name__} first.")
    write(saved_state(model), path)


def write(contents: Mapping[str, Any], path: PathLike) -> None:
    with atomic_write(path) as temporary:
        (write_safetensors if os.fspath(path).lower().endswith(SUFFIX) else torch.save)(contents, temporary)


def load(model: Model, path: PathLike) -> Model:
    """Cut a freshly built full-size model to the shapes in a file, and fill it with the file's weights.

    Args:
        model: The LightningModule or the network inside it. On any error, it stays as it was.
        path: A file from `save`, a Lightning checkpoint, a state_dict or a folder from `save_pretrained`.

    Returns:
        `model` itself, now pruned.

    Raises:
        ValueError: If the file is damaged, holds another architecture, or has a newer format.
        FileNotFoundError: If there is no such file.

    Example:
        >>> import prune_kit, torch
        >>> from torch import nn
        >>> def build():
        ...     return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4))
        >>> pruner = prune_kit.Pruner(build(), torch.randn(2, 8), keep_macs=0.5)
        >>> pruner.step(1.0)
        >>> prune_kit.save(pruner.shrink(), "pruned.pt")
        >>> prune_kit.load(build(), "pruned.pt")[0].out_features
        32
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"load takes a freshly built model first and then the path; got a {type(model).__name__} first."
        )
    contents = read(path)
    if is_built_as_cut(model, contents):
        contents = with_no_record(contents["state_dict"])
    if "pytorch-lightning_version" in contents:
        saved, plan, network = _from_lightning(contents, str(path))
    else:
        check_format(contents, str(path))
        try:
            saved, plan, network = {key: dict(contents[key]) for key in _TABLES}, Plan.from_state(contents), ""
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"{path} is damaged: its record of the cut can't be read ({first_line(error)})."
            ) from error
        if (is_folder(path) or not saved["dense_shapes"]) and saved["state_dict"].keys() != set(dense_keys(model)):
            saved["state_dict"] = under_own_keys(contents, plan, model)
    removed = [f"{edit.name}.{key}" for edit in plan.edits if isinstance(edit, Replace) for key in edit.keys]
    keys = dict.fromkeys([*saved["state_dict"], *removed])

    # One of the two may be the network and the other a module around it.
    own = dense_keys(model)
    target: nn.Module = model
    prefix = _prefix_of(own, keys, network)
    if prefix is None and (inside := _prefix_of(keys, own, None)) is not None:
        target, prefix = named_modules(model)[inside.removesuffix(".")], ""
    if prefix is None:
        odd = sorted(set(own) - set(keys)) or sorted(set(keys) - set(own))
        side = "the file" if odd[0] in own else "the model"
        raise ValueError(f"{path} holds another architecture: {side} has no {odd[0]} ({len(odd)} such tensors).")
    under = {key: _under(prefix, saved.get(key, {})) for key in (*_TABLES, "cut_earlier")}
    plan = _within(plan, prefix.removesuffix("."), str(path))
    with Rollback() as undo:
        undo.keep_values(named_tensors(target).values())
        undo.keep_structure(target)
        try:
            _fill(target, under, plan, str(path))
        except (KeyError, RuntimeError) as error:
            raise ValueError(f"{path} holds another architecture: {first_line(error)}") from error
    take_over_saving(target)
    return model


def _within(plan: Plan, network: str, path: str) -> Plan:
    """The plan for the network inside the saved module. No edit of a module around it is dropped."""
    around = [one for one in plan.module_edits if one.effect and one.name != network and is_within(network, [one.name])]
    for edit in around:
        if not edit.moves_inward:
            raise ValueError(f"In {path}, the module around this network {edit.effect}. Load onto that module.")
    inside = plan.renamed(partial(relative_name, parent=network))
    return inside + Plan(tuple(replace(edit, name="") for edit in around))


def _from_lightning(checkpoint: Mapping[str, Any], path: str) -> tuple[dict[str, Any], Plan, str]:
    """The checkpoint as `save` would have written its shrunk model, its plan, and the pruned network's prefix."""
    saved = with_no_record(checkpoint["state_dict"])
    callback = checkpoint.get("callbacks", {}).get(CALLBACK_KEY) or {}
    plan, prefix = Plan.from_state(saved), ""
    if callback:
        check_format(callback, path)
    if callback.get("fault"):
        raise ValueError(f"{path} can't be shrunk. {callback['fault']}")
    if pruner := callback.get("pruner"):
        check_format(pruner, path)
        prefix = f"{callback['module']}.".removeprefix(".")
        cuts = Plan.from_state(pruner["cuts"]).renamed(lambda name: (prefix + name).removesuffix("."))
        plan += cuts
        saved["dense_shapes"] |= {prefix + name: shape for name, shape in pruner["dense_shapes"].items()}
        # The plan has only this run's edits, so the numbers of a cut from before the run must be worked out.
        earlier = [name for name, shape in pruner["shapes"].items() if shape != pruner["dense_shapes"].get(name)]
        saved["cut_earlier"] = dict.fromkeys(prefix + name for name in earlier)
        if pruner["shrunk"]:  # the module's own running averages were cut with the network
            for average, followed in callback.get("moving", {}).items():
                plan += cuts.renamed(partial(_name_in_copy, original=followed, copy=average))
        else:
            for table in (saved["state_dict"], saved["other_buffers"]):
                table |= {name: plan.edited(name, table[name]) for name in plan.tensor_edits if name in table}
    return saved, plan, prefix


def _name_in_copy(name: str, original: str, copy: str) -> str | None:
    inner = relative_name(name, original)
    return None if inner is None else f"{copy}.{inner}".strip(".")


def _under(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in named.items() if f"{name}.".startswith(prefix)}


def _prefix_of(inner: Collection[str], outer: Collection[str], preferred: str | None) -> str | None:
    """The prefix under which `outer` has exactly the names in `inner`."""
    wanted, first = set(inner), next(iter(inner), "")
    candidates = [name.removesuffix(first) for name in outer if f".{name}".endswith(f".{first}")]
    found = [prefix for prefix in candidates if _under(prefix, dict.fromkeys(outer)).keys() == wanted]
    if len(found) > 1 and preferred not in found:
        raise ValueError(f"The network fits in several places ({', '.join(found)}). Load onto the whole module.")
    return preferred if preferred in found else next(iter(found), None)


def _fill(model: nn.Module, saved: Mapping[str, Any], plan: Plan, path: str) -> None:
    """Check everything, then resize and load."""
    if reason := impossible_edit(model, plan):
        raise ValueError(f"{path} is damaged, or holds another architecture: {reason}.")
    tensors = named_tensors(model)
    values = saved["state_dict"] | saved["other_buffers"]
    values |= {
        name: plan.edited(name, tensors[name]) for name in plan.tensor_edits if name not in values and name in tensors
    }
    values = {name: values[name] for name in tensors if name in values}
    if odd := [name for name, value in values.items() if not isinstance(value, Tensor)]:
        raise ValueError(f"{path} is damaged: its {odd[0]} is no tensor.")
    shapes = {name: value.shape for name, value in values.items()}
    groups = conv_groups(model, shapes)
    groups |= {name: count for name, count in plan.groups.items() if name in groups}
    if reason := misfit(model, shapes, saved["dense_shapes"], groups):
        raise ValueError(f"{path} holds another architecture: {reason}.")
    if reason := earlier_cut(model, plan, shapes):
        raise ValueError(f"The model has been cut further than the one in {path}: {reason}. Load into a fresh model.")
    resized = {
        name: laid_out_like(tensors[name], value.to(tensors[name]))
        for name, value in values.items()
        if value.shape != tensors[name].shape
    }
    recorded = {edit.name for edit in plan.edits if isinstance(edit, SetAttribute)}
    unrecorded = {
        name: shape
        for name, shape in shapes.items()
        if tuple(saved["dense_shapes"].get(name, shape)) == shape or name in saved["cut_earlier"]
    }
    # A model with a resize or a bypass notes every number within it.
    noted = [""] if any(edit.changes_outputs for edit in plan.module_edits) else plan.removed
    unknown = [name for name in unknown_groups(model, recorded) if not is_within(name, noted)]
    if unknown and resized.keys() & unrecorded.keys():
        raise ValueError(
            f"{path} has no record of the cut, and no shape tells how many groups {unknown[0]} has left. Write the "
            "model with prune_kit.save. If you have such a file of the same cut, load that first, and then this one."
        )
    plan += Plan(tuple(edit for edit in following_numbers(model, unrecorded) if edit.name not in recorded))
    replace_tensors(model, resized, groups)
    Plan(tuple(plan.module_edits)).apply(model)
    state = model.state_dict()  # for its own names, and the versions that it carries
    state.update({name: saved["state_dict"][plain_name(name)] for name in state if not is_record(name)})
    model.load_state_dict(state)
