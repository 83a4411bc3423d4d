"""What a run shows: a row for each epoch, and a table and figures at the end."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_warn

from prune_kit.callbacks.discovery import find_network
from prune_kit.callbacks.run import Run
from prune_kit.compat.collectives import alone
from prune_kit.engine import Engine
from prune_kit.engine.shrinking import shrunk_copy
from prune_kit.model.errors import first_line
from prune_kit.reporting.figures import make_figures
from prune_kit.reporting.metrics import should_rise
from prune_kit.reporting.table import format_table, macs_per_sample, measure
from prune_kit.reporting.text import columns, describe_cut

PREFIX = "pruning/"
NO_CONTROL = (
    "These are from different stages of training, so they don't tell what pruning cost.\n"
    "For that, compare with the same run at keep_macs=1, which cuts nothing."
)
History = Sequence[Mapping[str, Any]]


def log_epoch(trainer: Trainer, engine: Engine, stale: Collection[str]) -> dict[str, Any]:
    """Log the epoch's costs, and return its row of the history. `stale` names metrics left from an earlier epoch."""
    totals = engine.strategy.totals()
    logged = {"sparsity": totals["sparsity"], "progress": engine.progress}
    logged |= {f"{cost}_kept": totals[cost]["kept"] / totals[cost]["dense"] for cost in ("macs", "params")}
    values = {PREFIX + name: float(value) for name, value in logged.items()}
    trainer.lightning_module.log_dict(values, sync_dist=True, batch_size=1)  # dataloader_iter demands a size
    return {
        "epoch": trainer.current_epoch,
        "step": trainer.global_step,
        "progress": engine.progress,
        "sparsity": float(totals["sparsity"]),
        "macs": totals["macs"]["kept"],
        "params": totals["params"]["kept"],
        "metrics": scalars(trainer, trainer.callback_metrics.keys() - set(stale)),
    }


def scalars(trainer: Trainer, names: Collection[str]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in trainer.callback_metrics.items()
        if name in names and not name.startswith(PREFIX) and value.numel() == 1
    }


def show(run: Run) -> None:
    trainer, engine = run.trainer, run.engine
    try:
        if trainer.is_global_zero:
            _log_figures(trainer, engine, run.record.history)
        if run.settings.verbose:
            run.module.print(_costs(run) + _scores(trainer, run.record.scores, run.settings.cuts))
    except Exception as error:  # no fault in a report is worth a finished run
        rank_zero_warn(f"The run is complete, but its pruning report failed: {first_line(error)}")


def _costs(run: Run) -> str:
    models = find_network(run.dense_copy(), run.settings.network), shrunk_copy(run.engine.live)
    with alone():
        # MACs are for the example that the budget was counted on.
        timed = measure(*models, run.usage.timed, run.settings.options.runtime)
        before, after = (one | {"macs": macs_per_sample(each, run.usage.traced)} for one, each in zip(timed, models))
    return "\n".join([format_table(before, after), *describe_cut(run.engine.summary())])


def _scores(trainer: Trainer, scores: Mapping[str, Mapping[str, Any]], cuts: bool) -> str:
    if "end" not in scores:
        return "\n\nThe model was not validated after the last cut." if cuts and trainer.enable_validation else ""
    modes = {each.monitor: each.mode for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)}
    name = min(scores["end"]["metrics"], key=lambda name: (name not in modes, "val" not in name, "loss" in name))
    values = {key: score["metrics"][name] for key, score in scores.items() if name in score["metrics"]}
    if not cuts:
        return f"\n\nNothing was cut. {name} is {values['end']:.4f} at the end, in epoch {scores['end']['epoch']}."
    rows = [(name, "Epoch", "")]
    if "control" in values:
        rows.append(("Before this run", "", f"{values['control']:.4f}"))
    for key, label in (("before", "Before the cut"), ("after", "After the cut"), ("end", "At the end")):
        if key in values or "control" not in values:
            rows.append(
                (label, str(scores[key]["epoch"]), f"{values[key]:.4f}") if key in values else (label, "-", "-")
            )
    change = values["end"] - values.get("control", math.nan)
    lower_is_better = modes[name] == "min" if name in modes else should_rise(name) is False
    # A model that this run improved on was not fully trained.
    if change >= 0 if lower_is_better else change <= 0:
        verdict = f"Change against the trained model that this run began with: {change:+.4f}."
    else:
        verdict = NO_CONTROL
    return f"\n\n{columns(rows, '<>>')}\n{verdict}"


def _log_figures(trainer: Trainer, engine: Engine, history: History) -> None:
    loggers = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger | WandbLogger)]
    if not loggers or find_spec("matplotlib") is None:
        return
    for name, figure in make_figures(engine.summary(), engine.scorer.filter_sums, history).items():
        for logger in loggers:
            if isinstance(logger, WandbLogger):
                logger.log_image(PREFIX + name, [figure])
            else:
                logger.experiment.add_figure(PREFIX + name, figure, trainer.global_step, close=False)
