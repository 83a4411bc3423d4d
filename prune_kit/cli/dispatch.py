"""Reads the command line of a command that trains nothing, loads its model, and calls its function."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from prune_kit.callbacks import PruningCallback
from prune_kit.cli.config import CONFIGS, Parser, config_section, import_callables, load_file
from prune_kit.cli.loaded import LoadedModel
from prune_kit.cli.outputs import Outputs
from prune_kit.cli.search import search
from prune_kit.cli.verbs import export, inspect, prune, report, sensitivity
from prune_kit.model.naming import nearest
from prune_kit.options import TARGETS, Options

_SWITCHES = {
    "json": "Print JSON.",
    "int8": "Quantise the ONNX file on training batches. search then times and scores each model as such a file.",
}
_RUN_HELP = "A checkpoint written with PruningCallback, or a run's folder for its newest checkpoint."
_DATA_HELP = (
    "A folder of images, a text file of one example a line, or a class path. By default, the data that MODEL names."
)
_LIMITS = ("ignore", "round_to", "min_channels", "max_sparsity", "dimensions", "portable")
_VERBS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "inspect": (inspect, _LIMITS),
    "sensitivity": (sensitivity, ("criterion", "ignore", "task")),
    "prune": (prune, tuple(signature(Options).parameters)),
    "search": (search, (*_LIMITS, "criterion", "scope", "runtime", "recover", "task", "effort")),
    "export": (export, ("task",)),
    "report": (report, ()),
}


def run(verb: str, args: list[str]) -> None:
    function, option_names = _VERBS[verb]
    needs_model = "loaded" in signature(function).parameters
    parser = Parser(prog=f"prune-kit {verb}", description=function.__doc__.splitlines()[0])
    own = parser.add_function_arguments(
        function, as_positional=True, as_group=False, skip={"loaded", "options", "files", "runs", *_SWITCHES}
    )
    if "runs" in signature(function).parameters:
        own.append(parser.add_argument("runs", nargs="+", metavar="RUN", help=_RUN_HELP).dest)
    for switch in ["int8"] if verb == "search" else sorted(_SWITCHES.keys() & signature(function).parameters):
        parser.add_argument(f"--{switch}", action="store_true", help=_SWITCHES[switch])
        own.append(switch)
    if needs_model:
        model_keys = parser.add_class_arguments(LoadedModel, as_positional=True, skip={"data"}, instantiate=False)
        parser.add_argument("--data", type=LightningDataModule | None, help=_DATA_HELP)
    if option_names:
        skipped = signature(PruningCallback).parameters.keys() - option_names
        parser.add_class_arguments(PruningCallback, skip=skipped, instantiate=False, as_group=False)
    given = parser.parse_args(args).as_dict()
    if option_names and given["model"].lower().endswith(CONFIGS):
        defaults = _defaults_in_config(given, verb, option_names)
        given = parser.parse_args(args, parser.parse_object(defaults | {"model": given["model"]})).as_dict()
    keywords = {key: given[key] for key in own}
    if verb == "search" and keywords.pop("int8"):
        given["runtime"] = _with_int8(given["runtime"])
    torch.manual_seed(0)
    with _quiet_lightning():
        if option_names:
            keywords["options"] = import_callables({key: given[key] for key in option_names})
        if needs_model:
            keywords["loaded"] = LoadedModel(data=given["data"], **{key: given[key] for key in model_keys})
        if "files" in signature(function).parameters:
            # For search, the user names only the folder.
            named = verb != "search" and any(arg.partition("=")[0] in ("--output", "--plot") for arg in args)
            read = [value for key, value in given.items() if key not in ("output", "plot", "report")]
            keywords["files"] = Outputs(args, [read, needs_model and keywords["loaded"].specs], named=named)
        function(**keywords)


def _with_int8(runtime: Any) -> dict[str, Any]:
    settings = runtime if isinstance(runtime, dict) else {} if runtime == "eager" else {"name": runtime}
    return {"name": "onnxruntime", **settings, "int8": True}


def _defaults_in_config(given: dict[str, Any], verb: str, names: tuple[str, ...]) -> dict[str, Any]:
    """The options in the config's pruning section.

    If the config's target is not used, its granularity, criterion and scope are left out too.
    """
    section, left_out = config_section(given["model"], "pruning"), set[str]()
    if verb != "prune" or any(given[target] is not None for target in TARGETS):
        left_out = {*TARGETS, "granularity", "criterion", "scope"}
        left_out |= {"runtime"} if verb == "prune" and given["speedup"] is None else set()
    known = signature(PruningCallback).parameters
    for key in load_file(Path(given["model"]).expanduser()).keys() - {"pruning"}:
        if key in names or get_close_matches(str(key), ["pruning"], cutoff=0.8):  # other sections are a project's own
            raise ValueError(f"{given['model']} has {key!r} at its top level. Options go in the section 'pruning'.")
    for key in section.keys() - known:
        raise ValueError(f"{given['model']} has no such option as pruning.{key}. Nearest: {nearest(str(key), known)}.")
    return {key: value for key, value in section.items() if key in names and key not in left_out}


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Silence the banners and hints that Lightning prints for each new Trainer."""
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore", category=PossibleUserWarning):
            yield
    finally:
        logging.disable(logging.NOTSET)
