"""What a run shows: a row for each epoch, and a table and figures at the end."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_warn

from prune_kit.callbacks.discovery import Usage
from prune_kit.callbacks.resizing import widen
from prune_kit.engine import Engine
from prune_kit.graph.tracer import count_macs
from prune_kit.model.copying import plain_copy
from prune_kit.model.errors import first_line
from prune_kit.reporting.figures import make_figures
from prune_kit.reporting.table import format_table, measure

PREFIX = "pruning/"
History = Sequence[Mapping[str, Any]]


def log_epoch(trainer: Trainer, engine: Engine, stale: Collection[str]) -> dict[str, Any]:
    """Log the epoch's costs, and return its row of the history. `stale` names metrics left from an earlier epoch."""
    totals = engine.strategy.totals()
    logged = {"sparsity": totals["sparsity"], "progress": engine.progress}
    logged |= {f"{cost}_kept": totals[cost]["kept"] / totals[cost]["dense"] for cost in ("macs", "params")}
    trainer.lightning_module.log_dict({PREFIX + name: float(value) for name, value in logged.items()}, sync_dist=True)
    return {
        "epoch": trainer.current_epoch,
        "step": trainer.global_step,
        "progress": engine.progress,
        "sparsity": float(totals["sparsity"]),
        "macs": totals["macs"]["kept"],
        "params": totals["params"]["kept"],
        "metrics": {
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if not name.startswith(PREFIX) and name not in stale and value.numel() == 1
        },
    }


def finish(trainer: Trainer, engine: Engine, usage: Usage, history: History, verbose: bool) -> None:
    if engine.progress < 1:
        name, value = engine.options.target
        rank_zero_warn(
            f"Training ended short of the pruning target: {engine.progress:.0%} of the way to {name}={value}. "
            "Resume the run, or end the ramp earlier."
        )
    try:
        if trainer.is_global_zero:
            _log_figures(trainer, engine, history)
        if verbose and (trainer.is_global_zero or engine.sharded):  # all ranks help to gather
            trainer.lightning_module.print(_final_table(trainer, engine, usage, history))
    except Exception as error:  # no fault in a report is worth a finished run
        rank_zero_warn(f"The run is complete, but its pruning report failed: {first_line(error)}")


def _final_table(trainer: Trainer, engine: Engine, usage: Usage, history: History) -> str:
    dense = plain_copy(engine.model)
    if engine.shrunk:
        widen(dense, engine.state_dict())
    # MACs are for the example that the budget was counted on, not for the whole batch that is timed.
    before, after = (
        measure(each, usage.timed) | {"macs": count_macs(each, usage.traced)} for each in (dense, engine.shrink())
    )
    last = history[-1]["metrics"] if history else {}
    monitored = [getattr(callback, "monitor", None) for callback in trainer.checkpoint_callbacks]
    names = sorted(last, key=lambda name: (name not in monitored, "val" not in name, "loss" in name))
    if not names:
        return format_table(before, after)
    unpruned = [row["metrics"][names[0]] for row in history if not row["progress"] and names[0] in row["metrics"]]
    return format_table(before, after, names[0], unpruned[-1] if unpruned else None, last[names[0]])


def _log_figures(trainer: Trainer, engine: Engine, history: History) -> None:
    loggers = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger | WandbLogger)]
    if not loggers or find_spec("matplotlib") is None:
        return
    for name, figure in make_figures(engine.summary(), engine.filter_sums, history).items():
        for logger in loggers:
            if isinstance(logger, WandbLogger):
                logger.log_image(PREFIX + name, [figure])
            else:
                logger.experiment.add_figure(PREFIX + name, figure, trainer.global_step, close=False)
