"""Gather what the page shows from a pruner, a callback or a checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prune_kit.compat.extras import require
from prune_kit.model.layers import pair_sums
from prune_kit.model.naming import plain_name
from prune_kit.pruner import Pruner
from prune_kit.reporting.comparison import Run, render_comparison
from prune_kit.reporting.page import render
from prune_kit.storage.atomic import atomic_write
from prune_kit.storage.models import CALLBACK_KEY, check_format
from prune_kit.storage.reading import read


def report(source: Any, path: str | os.PathLike[str], *, title: str = "Pruning report") -> None:
    """Write a self-contained HTML page about a cut. It needs the `plot` extra.

    Args:
        source: A Pruner, a PruningCallback that has run, or a checkpoint that the callback wrote. A list of these, or
            a dict of them by name, is set side by side.
        path: A name that ends in .html.
        title: The page's heading.

    Raises:
        ValueError: If `path` has another suffix, or there is no run to describe.

    Example:
        >>> import prune_kit, torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
        >>> pruner = prune_kit.Pruner(model, torch.randn(2, 8), keep_macs=0.5)
        >>> pruner.step(1.0)
        >>> prune_kit.report(pruner, "report.html", title="Half the MACs")
    """
    require("plot", "The HTML report")
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The report's name must end in .html; got {path}.")
    if isinstance(source, list | tuple):
        source = {os.fspath(one) if _is_path(one) else f"run {place}": one for place, one in enumerate(source, 1)}
    if not isinstance(source, Mapping):
        page = render(title, *_run_of(source))
    elif source:
        page = render_comparison(title, {str(name): _run_of(one) for name, one in source.items()})
    else:
        raise ValueError("report was given no runs.")
    with atomic_write(path) as temporary:
        temporary.write_text(page, encoding="utf-8")


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _run_of(source: Any) -> Run:
    return _from_checkpoint(source) if _is_path(source) else _from_live(source)


def _from_live(source: Any) -> Run:
    pruner = getattr(source, "pruner", source)
    if not isinstance(pruner, Pruner):
        raise TypeError(
            f"report takes a Pruner, a PruningCallback that has run, or a checkpoint path; got {type(source).__name__}."
        )
    pruner.step(pruner.progress)  # prunes no further, but the sums are then those of the weights as they stand
    return Run(pruner.summary(), pruner.filter_sums, getattr(source, "history", []))


def _from_checkpoint(path: str | os.PathLike[str]) -> Run:
    checkpoint = read(path)
    state = checkpoint.get("callbacks", {}).get(CALLBACK_KEY)
    if not state or not state.get("summary"):
        raise ValueError(
            f"{path} records no pruning run. Give a .ckpt file written while training with PruningCallback."
        )
    check_format(state, str(path))
    tensors = {plain_name(name): tensor for name, tensor in checkpoint["state_dict"].items()}
    keys = {
        layer["name"]: f"{state['module']}.{layer['name']}.weight".lstrip(".") for layer in state["summary"]["layers"]
    }
    weights = {name: tensors[key] for name, key in keys.items() if key in tensors}
    sums = dict(zip(weights, pair_sums(list(weights.values())) if weights else ()))
    return Run(state["summary"], sums, state["history"])
