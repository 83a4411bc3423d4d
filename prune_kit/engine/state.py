"""An engine's state as tensors and plain values: all of it for a file, and an event's decisions for another rank."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from prune_kit.engine.core import Engine
from prune_kit.engine.live import LiveModel
from prune_kit.engine.preparing import analysis_for
from prune_kit.model.copying import plain_copy
from prune_kit.model.example import Example
from prune_kit.options import Options
from prune_kit.planning.analysis import Analysis
from prune_kit.planning.resuming import resumed_progress
from prune_kit.storage.models import FORMAT_VERSION, check_format
from prune_kit.surgery.plan import Plan

State = Mapping[str, Any]


def state_of(engine: Engine) -> dict[str, Any]:
    live, scorer = engine.live, engine.scorer
    return decisions_of(engine) | {
        "format_version": FORMAT_VERSION,
        "options": engine.options.describe(),
        "seed": scorer.seed,
        "shapes": live.shapes,
        "dense_shapes": live.dense_shapes,
        "cuts": engine.strategy.plan().state_dict(),
        "applied": live.applied.state_dict(),
        "shrunk": live.shrunk,
        "taylor": scorer.taylor.total,
        "snapshot": engine.snapshot,
    }


def analysis_to_resume(model: nn.Module, example: Example, options: Options, state: State | None) -> Analysis:
    """It has room for the cuts of the `state`, whose target may be out of reach for a new run."""
    analysis = analysis_for(model, example, options)
    if state:
        check_format(state, "The pruner's state")
        analysis.follow_saved(state["masks"])
    return analysis


def restore(engine: Engine, state: State) -> None:
    progress = resumed_progress(state, engine.options, engine.live.shapes)
    _check_edits(engine.live, state)
    if engine.refusal:  # its analysis has room for any earlier run's cuts, and only those of this one may be made
        engine.prepare(engine.model, analysis_to_resume(engine.model, engine.example, engine.options, state))
    elif not engine.progress and engine.analysis.follow_saved(state["masks"]):
        engine.analysis.model = plain_copy(engine.model) if engine.live.sharded else engine.model
        engine.prepare(engine.model, engine.analysis)
    live, scorer, saved, now = engine.live, engine.scorer, state["options"], engine.options.describe()
    engine.strategy.load_state_dict(state["masks"] | {"applied": state.get("applied")})
    if saved["speedup"] != now["speedup"]:
        engine.strategy.forget_target()
    if engine.refusal:
        engine.time_ahead()  # a speed-up that the state has not planned must be in reach now
    engine.refusal = None
    engine.progress, engine.snapshot, engine.drift = progress, state["snapshot"], state.get("drift")
    scorer.events, scorer.seed = state["events"], state["seed"]
    scorer.taylor.total = state["taylor"] if saved["ignore"] == now["ignore"] else None
    live.apply_edits()
    if state["shrunk"] and not live.shrunk:
        live.cut()
    engine.apply_masks()


def _check_edits(live: LiveModel, state: State) -> None:
    """What a model has lost can't be brought back."""
    if live.applied.edits and live.applied != Plan.from_state(state.get("applied") or {"groups": {}}):
        raise ValueError("The model has been resized, and this state has another size. Load it with a fresh model.")
    if live.shrunk and not (
        state["shrunk"] and torch.equal(state["masks"]["keep"].cpu(), live.strategy.state_dict()["keep"])
    ):
        raise ValueError("The model has shrunk in place, and this state has other masks. Load it with a fresh model.")


def decisions_of(engine: Engine) -> dict[str, Any]:
    return {
        "masks": engine.strategy.state_dict(),
        "progress": engine.progress,
        "events": engine.scorer.events,
        "drift": engine.drift,
    }


@torch.no_grad()
def adopt(engine: Engine, decisions: State) -> None:
    """Take over what the engine of an equal model, on another rank, has just decided."""
    engine.scorer.sums()
    engine.strategy.load_state_dict(decisions["masks"])
    engine.live.apply_edits()
    engine.live.rescale_magnitudes()
    engine.progress, engine.drift = decisions["progress"], decisions["drift"]
    if decisions["events"] != engine.scorer.events:
        engine.scorer.end_event()
    engine.apply_masks()
