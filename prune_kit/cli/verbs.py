"""The commands that train nothing. Each one's options are its function's keyword arguments."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from inspect import signature
from json import dumps
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import nn
from tqdm import tqdm

import prune_kit
from prune_kit import reporting
from prune_kit.calibration.judge import Judge
from prune_kit.callbacks import PruningCallback
from prune_kit.cli.config import CONFIGS, Parser, config_section, import_callables
from prune_kit.cli.loaded import LoadedModel
from prune_kit.cli.origins import save_with_origin
from prune_kit.cli.outputs import Outputs, unused_name
from prune_kit.cli.scoring import Score, Validation
from prune_kit.cli.search import search
from prune_kit.compat.extras import require
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.naming import nearest
from prune_kit.options import TARGETS, Options, check_count
from prune_kit.pruner import pruned_copy
from prune_kit.reporting import markup
from prune_kit.reporting.answers import side_by_side
from prune_kit.reporting.figures import sensitivity_figure
from prune_kit.reporting.page import render
from prune_kit.reporting.sensitivity import MaskedGroups
from prune_kit.reporting.table import format_table, measure
from prune_kit.reporting.text import describe_cut, format_groups, format_sensitivity
from prune_kit.storage.atomic import atomic_write
from prune_kit.storage.paths import is_folder, locate

_SWITCHES = {
    "json": "Print JSON.",
    "int8": "Quantise the ONNX file on training batches, and report the drift, the size and the speed.",
}
_RUN_HELP = "A checkpoint written with PruningCallback, or a run's folder for its newest checkpoint."
_DATA_HELP = (
    "A folder of images, a text file of one example a line, or a class path. By default, the data that MODEL names."
)
_LIMITS = ("ignore", "round_to", "min_channels", "max_sparsity", "dimensions")


def inspect(loaded: LoadedModel, options: dict[str, Any], *, json: bool = False) -> None:
    """Show the channel groups, each one's share of the cost, what is protected, and the reachable minimum."""
    options["round_to"] = options["round_to"] or 1  # where a target needs it, the default rounding gives way
    summary = prune_kit.Pruner(loaded.network, loaded.example, keep_macs=1.0, **options).summary()
    print(dumps(summary, indent=2) if json else format_groups(summary))


def sensitivity(
    loaded: LoadedModel,
    options: dict[str, Any],
    outputs: Outputs,
    *,
    fractions: tuple[float, ...] = (0.25, 0.5, 0.75),
    metric: str | None = None,
    val_batches: int = 10,
    plot: str | None = "sensitivity.png",
    json: bool = False,
) -> None:
    """Prune one group at a time, and score the model on validation data, or with no labels by its task.

    Args:
        fractions: The shares of each group's channels to remove.
        metric: The logged metric to show. By default, the first that validation logs.
        val_batches: How many batches to score each model on.
        plot: The picture to write, or null for none.
    """
    check_count("val_batches", val_batches)
    if not fractions:
        raise ValueError("fractions needs at least one value.")
    if plot is not None:
        require("plot", "The plot, which --plot null leaves out,")
        plot = _checked_output(outputs, plot, ".png", ".svg", ".pdf")
    validation = Validation(loaded, val_batches, options["task"])
    if baseline := validation.first_score(metric):
        score, basis = partial(validation.score, metric=baseline.metric), baseline.basis
    elif metric or not loaded.has_loader("train_dataloader"):
        need = "--metric can't be used" if metric else "sensitivity needs --data, or a run's config as the model"
        raise ValueError(f"{need}, since {validation.obstacle}.")
    else:
        batches = loaded.batches(val_batches, options)
        score = partial(_task_score, Judge(batches, batches.held_out + batches.fitted))  # nothing is fitted here
        baseline = score(loaded.network)
        basis = baseline.basis.replace(" validation", "", 1)
    trials = MaskedGroups(loaded.network, loaded.example, fractions, **options)
    groups: dict[str, dict[str, Any]] = {}
    for name, removed, masked in tqdm(trials, desc="Sensitivity", unit="model"):
        group = groups.setdefault(name, {"name": name, "removed": [], "values": []})
        group["removed"].append(removed)
        group["values"].append(score(masked).value)
    result = {"metric": baseline.metric, "baseline": baseline.value, "samples": baseline.samples}
    result |= {"fractions": fractions, "groups": list(groups.values())}
    print(dumps(result, indent=2) if json else f"{format_sensitivity(result)}\n{basis}")
    if plot is not None:
        with outputs.writing(plot) as path, atomic_write(path) as temporary:
            sensitivity_figure(result).savefig(temporary, dpi=150)
        if not json:
            print(f"Wrote {plot}")


def _task_score(judge: Judge, network: nn.Module) -> Score:
    with torch.no_grad():
        drift = judge.drift(scratch_copy(network).float())
    if drift is None:
        raise ValueError("This model's outputs can't be compared with the dense model's, so it needs validation data.")
    return Score(" or ".join(dict.fromkeys(one.metric for one in drift.outputs)), drift.worst.value, drift.samples)


def prune(
    loaded: LoadedModel,
    options: dict[str, Any],
    outputs: Outputs,
    *,
    output: str = "pruned.pt",
    calibration_batches: int | None = None,
    metric: str | None = None,
    val_batches: int | None = None,
    report: str | None = None,
) -> None:
    """Prune in one shot. Given data, refit the weights that stay on training batches, and score the result.

    Args:
        output: The file to write, for prune_kit.load and the other commands.
        calibration_batches: How many training batches to use, or 0 for none. By default, all that the effort affords.
        metric: The logged metric to show. By default, the first that validation logs.
        val_batches: How many validation batches to score on, or 0 for none. By default, all.
        report: An HTML page to write, with the dense and the pruned model's answers to a few samples.
    """
    if report is not None:
        require("plot", "The HTML report")
        report = _checked_output(Outputs([], None, named=True), report, ".html", ".htm")
    output = _checked_output(outputs, output, ".pt", ".pth", ".safetensors")
    Options.parse(options)  # before the data is read
    check_count("calibration_batches", calibration_batches or 0, lowest=0)
    check_count("val_batches", val_batches or 0, lowest=0)
    validation = Validation(loaded, val_batches, options["task"])
    if not (dense := validation.first_score(metric)) and metric:
        warnings.warn(f"{metric} is not shown, since {validation.obstacle}.", stacklevel=1)
    calibrated = calibration_batches != 0 and loaded.has_loader("train_dataloader")
    calls = loaded.feed.calls(calibration_batches) if calibrated else None
    engine = pruned_copy(loaded.network, loaded.example, calls, **options)
    small, cut = engine.model, describe_cut(engine.summary(), trains_on=False)
    if engine.was_interrupted:  # worth keeping, but it must not pass for the finished model
        save_with_origin(loaded.whole_with(small), loaded.specs, output := unused_name(output, "interrupted"))
        print(*cut, f"The recovery was interrupted. Wrote {output}, with the best state that it had reached.", sep="\n")
        raise KeyboardInterrupt
    with outputs.writing(output) as path:
        save_with_origin(loaded.whole_with(small), loaded.specs, path)
    scores = (dense.metric, dense.value, validation.score(small, dense.metric).value) if dense else ()
    before, after = measure(loaded.network, small, loaded.example, engine.options.runtime)
    table = format_table(before, after, *scores) + (f"\n{dense.basis}" if dense else "")
    print(table, *cut, sep="\n")
    loaded.note_if_untrained()
    if not calibrated:
        remedy = "raise --calibration_batches" if loaded.has_loader("train_dataloader") else "give --data"
        print(f"The weights were not refitted, which costs accuracy: {remedy}, or fine-tune the result with fit.")
    print(f"Wrote {output}")
    if report is not None:
        answers = side_by_side(loaded.batches(calibration_batches, options), small, loaded.words()) if calls else []
        engine.score()  # the sums of the weights as they now stand
        page = render(output, engine.summary(), engine.filter_sums, None, [markup.preformatted(table), *answers])
        with atomic_write(report) as temporary:
            temporary.write_text(page, encoding="utf-8")
        print(f"Wrote {report}")


def export(
    loaded: LoadedModel,
    options: dict[str, Any],
    outputs: Outputs,
    *,
    output: str = "model.onnx",
    dynamic_batch: bool = True,
    int8: bool = False,
    calibration_batches: int | None = None,
) -> None:
    """Write the model for deployment, and check the file against it.

    Args:
        output: A .onnx file, checked in ONNX Runtime, or a .pt2 file for torch.export.load.
        dynamic_batch: Let the file take any batch size.
        calibration_batches: How many training batches to quantise on. By default, as many as the ranges need.
    """
    output = _checked_output(outputs, output, *((".onnx",) if int8 else (".onnx", ".pt2")))
    check_count("calibration_batches", 1 if calibration_batches is None else calibration_batches)
    if int8 and not loaded.has_loader("train_dataloader"):
        raise ValueError("--int8 needs inputs to find the range of each activation. Give --data, such as a folder.")
    if loaded.example.call is not Example().call:
        raise ValueError("The model has no forward that takes the data. Choose the submodule to export with --module.")
    loaded.note_if_untrained()
    options |= {"int8": int8, "calibration": loaded.feed.calls(calibration_batches) if int8 else None}
    with outputs.writing(output) as path:
        result = prune_kit.export(loaded.network, loaded.example, path, dynamic_batch=dynamic_batch, **options)
    print(replace(result, path=output))


def report(runs: list[str], outputs: Outputs, *, output: str = "report.html", title: str | None = None) -> None:
    """Write a self-contained HTML page about a run, or about several side by side.

    Args:
        output: The page to write.
        title: The page's heading. By default, the checkpoint's path.
    """
    paths = {run: _newest_checkpoint(run) for run in runs}
    output = _checked_output(outputs, output, ".html", ".htm")
    with outputs.writing(output) as path:
        if len(paths) == 1:
            reporting.report(paths[runs[0]], path, title=title or paths[runs[0]])
        else:
            reporting.report(paths, path, title=title or f"{len(paths)} runs")
    print(f"Wrote {output}")


def _newest_checkpoint(run: str) -> str:
    if not is_folder(run) or run.rstrip("/").endswith(".ckpt"):  # a sharded checkpoint is a folder
        return run
    system, folder = locate(run)
    if not (found := [name for name in system.find(folder, withdirs=True) if name.endswith(".ckpt")]):
        raise FileNotFoundError(f"{run} holds no .ckpt file.")
    return run.rstrip("/") + max(found, key=system.modified).removeprefix(folder.rstrip("/"))


_VERBS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "inspect": (inspect, _LIMITS),
    "sensitivity": (sensitivity, ("criterion", "ignore", "task")),
    "prune": (prune, tuple(signature(Options).parameters)),
    "search": (search, (*_LIMITS, "criterion", "runtime", "recover", "task", "effort")),
    "export": (export, ("task",)),
    "report": (report, ()),
}


def run(verb: str, args: list[str]) -> None:
    function, option_names = _VERBS[verb]
    needs_model = "loaded" in signature(function).parameters
    parser = Parser(prog=f"prune-kit {verb}", description=function.__doc__.splitlines()[0])
    own = parser.add_function_arguments(
        function, as_positional=True, as_group=False, skip={"loaded", "options", "outputs", "runs", *_SWITCHES}
    )
    if "runs" in signature(function).parameters:
        own.append(parser.add_argument("runs", nargs="+", metavar="RUN", help=_RUN_HELP).dest)
    for switch in sorted(_SWITCHES.keys() & signature(function).parameters):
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
    torch.manual_seed(0)
    with _quiet_lightning():
        if needs_model:
            keywords["loaded"] = LoadedModel(data=given["data"], **{key: given[key] for key in model_keys})
        if option_names:
            keywords["options"] = import_callables({key: given[key] for key in option_names})
        if "outputs" in signature(function).parameters:
            # For search, the user names only the folder.
            named = verb != "search" and any(arg.partition("=")[0] in ("--output", "--plot") for arg in args)
            read = [value for key, value in given.items() if key not in ("output", "plot", "report")]
            keywords["outputs"] = Outputs(args, [read, needs_model and keywords["loaded"].specs], named=named)
        function(**keywords)


def _defaults_in_config(given: dict[str, Any], verb: str, names: tuple[str, ...]) -> dict[str, Any]:
    """The options in the config's pruning section. Its way of cutting belongs to its target, and goes with that."""
    section, left_out = config_section(given["model"], "pruning"), set[str]()
    if verb != "prune" or any(given[target] is not None for target in TARGETS):
        left_out = {*TARGETS, "granularity", "criterion", "scope"}
        left_out |= {"runtime"} if verb == "prune" and given["speedup"] is None else set()
    known = signature(PruningCallback).parameters
    for key in section.keys() - known:
        raise ValueError(f"{given['model']} has no such option as pruning.{key}. Nearest: {nearest(str(key), known)}.")
    return {key: value for key, value in section.items() if key in names and key not in left_out}


def _checked_output(outputs: Outputs, path: str, *suffixes: str) -> str:
    if Path(path).suffix.lower() not in suffixes:
        raise ValueError(f"The name of the file to write must end in {' or '.join(suffixes)}; got {path}.")
    return outputs.choose(path)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Each validation builds a Trainer, whose greetings and hints would bury the result."""
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore", category=PossibleUserWarning):
            yield
    finally:
        logging.disable(logging.NOTSET)
