"""The commands that train nothing. Each one's options are its function's keyword arguments."""

import warnings
from dataclasses import replace
from functools import partial
from json import dumps
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

import prune_kit
from prune_kit import reporting
from prune_kit.calibration.judge import Judge
from prune_kit.cli.folders import check_folder, write_folder
from prune_kit.cli.loaded import LoadedModel
from prune_kit.cli.origins import save_with_origin
from prune_kit.cli.outputs import Outputs, unused_name
from prune_kit.cli.scoring import Score, Validation
from prune_kit.compat.extras import require
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.options import Options, check_count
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


def inspect(loaded: LoadedModel, options: dict[str, Any], *, json: bool = False) -> None:
    """Show the channel groups, each one's fraction of the cost, what is protected, and the reachable minimum."""
    options["round_to"] = options["round_to"] or 1  # where a target needs it, the default rounding gives way
    summary = prune_kit.Pruner(loaded.network, loaded.example, keep_macs=1.0, **options).summary()
    print(dumps(summary, indent=2) if json else format_groups(summary))


def sensitivity(
    loaded: LoadedModel,
    options: dict[str, Any],
    files: Outputs,
    *,
    fractions: tuple[float, ...] = (0.25, 0.5, 0.75),
    metric: str | None = None,
    val_batches: int = 10,
    plot: str | None = "sensitivity.png",
    json: bool = False,
) -> None:
    """Prune one group at a time, and score the model on validation data, or with no labels by its task.

    Args:
        fractions: The fractions of each group's channels to remove.
        metric: The logged metric to show. By default, the first that validation logs.
        val_batches: How many batches to score each model on.
        plot: The picture to write, or null for none.
    """
    check_count("val_batches", val_batches)
    if not fractions:
        raise ValueError("fractions needs at least one value.")
    if plot is not None:
        require("plot", "The plot, which --plot null leaves out,")
        plot = _checked_output(files, plot, ".png", ".svg", ".pdf")
    validation = Validation(loaded, val_batches, options["task"])
    if baseline := validation.first_score(metric):
        score = partial(validation.score, metric=baseline.metric)
    elif metric or not loaded.has_loader("train_dataloader"):
        need = "--metric can't be used" if metric else "sensitivity needs --data, or a run's config as the model"
        raise ValueError(f"{need}, since {validation.obstacle}.")
    else:
        batches = loaded.batches(val_batches, options)
        score = partial(_task_score, Judge(batches, batches.held_out + batches.fitted))  # nothing is fitted here
        baseline = score(loaded.network)
    trials = MaskedGroups(loaded.network, loaded.example, fractions, **options)
    groups: dict[str, dict[str, Any]] = {}
    for name, removed, masked in tqdm(trials, desc="Sensitivity", unit="model"):
        group = groups.setdefault(name, {"name": name, "removed": [], "values": []})
        group["removed"].append(removed)
        group["values"].append(score(masked).value)
    result = {"metric": baseline.metric, "baseline": baseline.value, "samples": baseline.samples}
    result |= {"fractions": fractions, "groups": list(groups.values())}
    print(dumps(result, indent=2) if json else f"{format_sensitivity(result)}\n{baseline.basis}")
    if plot is not None:
        with files.writing(plot) as path, atomic_write(path) as temporary:
            sensitivity_figure(result).savefig(temporary, dpi=150)
        if not json:
            print(f"Wrote {plot}")


def _task_score(judge: Judge, network: nn.Module) -> Score:
    with torch.no_grad():
        drift = judge.drift(scratch_copy(network).float())
    if drift is None:
        raise ValueError("This model's outputs can't be compared with the dense model's, so it needs validation data.")
    name = " or ".join(dict.fromkeys(one.metric for one in drift.outputs))
    return Score(name, drift.worst.value, drift.samples, "training")


def prune(
    loaded: LoadedModel,
    options: dict[str, Any],
    files: Outputs,
    *,
    output: str = "pruned.pt",
    calibration_batches: int | None = None,
    metric: str | None = None,
    val_batches: int | None = None,
    report: str | None = None,
) -> None:
    """Prune in one shot. Given data, refit the weights that stay on training batches, and score the result.

    Args:
        output: The file to write, for prune_kit.load and the other commands. With no suffix, a Hugging Face folder.
        calibration_batches: How many training batches to use, or 0 for none. By default, all that the effort affords.
        metric: The logged metric to show. By default, the first that validation logs.
        val_batches: How many validation batches to score on, or 0 for none. By default, all.
        report: An HTML page to write, with the dense and the pruned model's answers to a few samples.
    """
    if report is not None:
        require("plot", "The HTML report")
        report = _checked_output(Outputs([], None, named=True), report, ".html", ".htm")
    if as_folder := not Path(output).suffix:
        check_folder(loaded.whole, output)
    else:
        output = _checked_output(files, output, ".pt", ".pth", ".safetensors")
    Options.parse(options)  # before the data is read
    check_count("calibration_batches", calibration_batches or 0, lowest=0)
    check_count("val_batches", val_batches or 0, lowest=0)
    validation = Validation(loaded, val_batches, options["task"])
    if not (dense := validation.first_score(metric)) and metric:
        warnings.warn(f"{metric} is not shown, since {validation.obstacle}.", stacklevel=1)
    calibrated = calibration_batches != 0 and loaded.has_loader("train_dataloader")
    calls = loaded.feed.calls(calibration_batches) if calibrated else None
    engine = pruned_copy(loaded.network, loaded.example_to_cut(), calls, **options)
    small, cut = engine.model, describe_cut(engine.summary(), trains_on=False)
    if engine.was_interrupted:  # keep the result, under a name that marks it as incomplete
        output = unused_name(f"{Path(output)}.pt" if as_folder else output, "interrupted")
        save_with_origin(loaded.whole_with(small), loaded.specs, output)
        print(*cut, f"The recovery was interrupted. Wrote {output}, with the best state that it had reached.", sep="\n")
        raise KeyboardInterrupt
    if as_folder:
        write_folder(loaded.whole_with(small), loaded.arch, output)
    else:
        with files.writing(output) as path:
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
        engine.scorer.sums()  # the sums of the weights as they now stand
        page = render(output, engine.summary(), engine.scorer.filter_sums, None, [markup.preformatted(table), *answers])
        with atomic_write(report) as temporary:
            temporary.write_text(page, encoding="utf-8")
        print(f"Wrote {report}")


def export(
    loaded: LoadedModel,
    options: dict[str, Any],
    files: Outputs,
    *,
    output: str = "model.onnx",
    dynamic: bool | None = None,
    dynamic_batch: bool = True,
    outputs: list[str] | dict[Any, str] | str | None = None,
    int8: bool = False,
    calibration_batches: int | None = None,
) -> None:
    """Write the model for deployment, and check the file against it.

    Args:
        output: A .onnx file, checked in ONNX Runtime, a .pt2 file for torch.export.load, or a Hugging Face folder.
        dynamic: true frees every size that the model allows, and false none. By default, the batch and a text's length.
        dynamic_batch: Let the file take any batch size.
        outputs: The outputs to keep, such as '[logits]', or a dict that also gives each a new name.
        calibration_batches: How many training batches to quantise on. By default, as many as the ranges need.
    """
    if not (Path(output).suffix or int8):
        check_folder(loaded.whole, output)
        write_folder(loaded.whole, loaded.arch, output)
        print(f"Wrote {output}")
        return
    output = _checked_output(files, output, *((".onnx",) if int8 else (".onnx", ".pt2")))
    check_count("calibration_batches", 1 if calibration_batches is None else calibration_batches)
    if int8 and not loaded.has_loader("train_dataloader"):
        raise ValueError("--int8 needs inputs to find the range of each activation. Give --data, such as a folder.")
    if loaded.example.call is not Example().call:
        raise ValueError("The model has no forward that takes the data. Choose the submodule to export with --module.")
    loaded.note_if_untrained()
    options |= {"int8": int8, "calibration": loaded.feed.calls(calibration_batches) if int8 else None}
    options |= {"dynamic": dynamic, "dynamic_batch": dynamic_batch, "outputs": outputs}
    with files.writing(output) as path:
        result = prune_kit.export(loaded.network, loaded.example, path, **options)
    print(replace(result, path=output))


def report(runs: list[str], files: Outputs, *, output: str = "report.html", title: str | None = None) -> None:
    """Write a self-contained HTML page about a run, or about several side by side.

    Args:
        output: The page to write.
        title: The page's heading. By default, the checkpoint's path.
    """
    paths = {run: _newest_checkpoint(run) for run in runs}
    output = _checked_output(files, output, ".html", ".htm")
    with files.writing(output) as path:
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


def _checked_output(files: Outputs, path: str, *suffixes: str) -> str:
    if Path(path).suffix.lower() not in suffixes:
        raise ValueError(f"The name of the file to write must end in {' or '.join(suffixes)}; got {path}.")
    return files.choose(path)
