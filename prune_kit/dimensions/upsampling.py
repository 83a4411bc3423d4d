"""The dimension "upsampling": a decoder's last stages stay at a lower resolution, and the output is enlarged."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from itertools import product
from typing import Any

from torch import nn

from prune_kit.calibration.batches import Batches
from prune_kit.dimensions.dimension import Dimension, Ladder, Level, Specimen, Summary
from prune_kit.dimensions.flow import downstream, layer_steps, modules_around, work
from prune_kit.dimensions.scope import Refusal, Scope, Trial, output_at, shape_rules, without
from prune_kit.dimensions.units import moving
from prune_kit.graph.tape import OpCall, Tape
from prune_kit.model.naming import is_within, named_modules, plain_name, relative_name
from prune_kit.surgery.edits import LimitUpsampling
from prune_kit.surgery.low_resolution import SLACK
from prune_kit.surgery.outputs import Rule
from prune_kit.surgery.plan import Plan
from prune_kit.surgery.scaling import scaling_parts

ENLARGING = ("interpolate", "conv_transpose2d", "pixel_shuffle")
CROPPING = ("getitem", "narrow", "pad")
FACTORS = (2, 4, 8)  # a segmenter that was coarser still measured far below a plain resize


class Upsampling(Dimension):
    """A level is how many times shorter the sides of the last maps are."""

    option = key = state_key = "upsampling"
    is_live = True
    # The last layers were trained on enlarged maps, and training soon adapts them to smaller ones.
    recoverable = 0.6

    def __init__(self, specimen: Specimen) -> None:
        self._plans: dict[int, Plan] = {}
        self._estimates: dict[int, float] = {}
        try:
            for factor, plan, tape in _levels(specimen):
                self._plans[factor], self._estimates[factor] = plan, tape.written_bytes / specimen.tape.written_bytes
        except Refusal as refusal:
            if not self._plans:
                self.refuse(str(refusal))

    @property
    def deepest(self) -> Level:
        return max(self._plans, default=None)

    def ladder(self, batches: Batches, cost: Callable[[Level], float], idle: Collection[str]) -> Ladder:
        return Ladder(self._estimates, range(1, len(FACTORS) + 1))

    def plan(self, level: Level) -> Plan:
        return self._plans[level]

    def from_state(self, saved: Any, applied: Plan) -> Level:
        if saved not in self._plans:
            raise LookupError("the upsampling")
        return saved

    def summary(self, level: Level, removed: Collection[str]) -> Summary:
        return {"factor": level or 1, "maximum": self.deepest} if self._plans else None

    def phrase(self, level: Level) -> str:
        return f"last stages at 1/{level} of their size"

    @staticmethod
    def describe(summary: Summary) -> str | None:
        if summary["factor"] == 1:
            return None
        return f"The decoder stops at 1/{summary['factor']} of its height and width, and the output is enlarged."

    @staticmethod
    def describe_reach(summary: Summary) -> str:
        return f"The decoder can stop at 1/{summary['maximum']} of its height and width."


def _levels(specimen: Specimen) -> Iterator[tuple[int, Plan, Tape]]:
    """The levels that a trial proves. The first that fails ends them with a Refusal."""
    tape, outside = specimen.tape, specimen.example.outside
    enlarging = {
        index: layers
        for index, step in enumerate(tape.steps)
        if _enlarges(step) and (layers := _layers_on_maps(tape, index, outside))
    }
    if not enlarging:
        raise Refusal("no layer works on an enlarged map, as a decoder's layers do")
    trial, top = Trial(specimen.model, specimen.example), max(_height(tape.steps[index]) for index in enlarging)
    least = work(tape)
    for factor in FACTORS:
        left_out = [index for index in enlarging if _height(tape.steps[index]) > SLACK * top / factor]
        if min(tape.steps[index].reads[0].shape[2] for index in left_out) > SLACK * top / factor:
            return
        steps = sorted({*left_out, *(layer for index in left_out for layer in enlarging[index])})
        around = [modules_around(tape, index) for index in steps]
        refusal = Refusal("no single module holds the decoder's last stages and all the layers after them")
        holders = [name for name in around[0] if all(name in others for others in around)]
        for name, stages in product(holders, dict.fromkeys([(), _stages(tape, enlarging, top / factor)])):
            guarded, *pooled = (relative_name(one, name) or "" for one in (around[-1][0], *stages))
            try:
                plan = _plan(trial, name, guarded, tuple(filter(None, pooled)), top / factor)
                edited = _checked(trial, plan, tape, least)
            except Refusal as error:
                refusal = error
            else:
                least = work(edited)
                yield factor, plan, edited
                break
        else:
            raise refusal


def _enlarges(step: OpCall) -> bool:
    if step.name not in ENLARGING or not step.reads or not len(step.reads[0].shape) == len(step.outputs[0].shape) == 4:
        return False
    return all(1 < old < new / SLACK for old, new in zip(step.reads[0].shape[2:], step.outputs[0].shape[2:]))


def _height(step: OpCall) -> int:
    return step.outputs[0].shape[2]


def _layers_on_maps(tape: Tape, enlargement: int, outside: Collection[str]) -> list[int]:
    """The layers after an enlargement, if any of them works at its size. An enlarged input image has none."""
    step = tape.steps[enlargement]
    if any(is_within(name, outside) for name in modules_around(tape, enlargement)):
        return []
    earlier = layer_steps(tape, range(enlargement), outside)[:1]
    layers = layer_steps(tape, downstream(tape, step.outputs), outside) if earlier else []
    shapes = [tape.steps[index].outputs[0].shape for index in layers]
    return layers if any(len(shape) == 4 and shape[2] * SLACK > _height(step) for shape in shapes) else []


def _stages(tape: Tape, enlarging: Collection[int], height: float) -> tuple[str, ...]:
    """The modules that take a skip connection, and enlarge another map to meet it that is now to stay as it is."""
    found = []
    for call in tape.calls:
        heights = {value.shape[2] for value in call.inputs if value and len(value.shape) == 4}
        if len(heights) > 1 and SLACK * min(heights) > height and any(call.start <= n < call.stop for n in enlarging):
            found.append(plain_name(call.name))
    return tuple(dict.fromkeys(found))


def _plan(trial: Trial, name: str, guarded: str, pooled: tuple[str, ...], height: float) -> Plan:
    """The module `name` keeps its maps at this `height`, and enlarges those that it returns."""
    scopes, dense = Scope.both(trial, name), trial.edited(Plan())
    resize = scaling_parts(named_modules(dense)[name]).get("ResizeAround")
    side = resize["after"][0] if resize else scopes[0].size[0]
    scale = Fraction(round(height / side)) if height > side else Fraction(1, round(side / height))
    edit = LimitUpsampling(name, guarded, (), (), (scale.numerator, scale.denominator), pooled)
    limited, rules = trial.edited(Plan((edit,))), []
    for scope in scopes:
        seen = [scope.seen(dense, scope.size)]
        changed = [scope.seen(limited, scope.size)]
        with suppress(Refusal):  # odd sizes show which way the sides are rounded, if the module takes them
            odd = [scope.seen(dense, (scope.size[0] + step, scope.size[1] + step)) for step in (-1, 1)]
            shape_rules([*seen, *odd], changed)
            seen += odd
        found, runs = shape_rules(seen, changed), ((dense, scope.size), (limited, scope.size))
        maps = [rule for rule in resize["outputs"] if rule["kind"] != "pixels"] if resize else []
        found = scope.with_distributions(found, *runs)
        _check_values(scope, found, maps, dense, limited)
        rules.append(tuple(found))
    if not (rules[0] or resize):
        raise Refusal("the decoder returns no map that could be enlarged in its place")
    return Plan((replace(edit, outputs=rules[0], training_outputs=rules[-1]),))


def _check_values(
    scope: Scope, grids: Sequence[Rule], resized: Sequence[Rule], dense: nn.Module, limited: nn.Module
) -> None:
    """The `grids` will be enlarged, and those that are `resized` are already. No other value can be brought back."""
    doubts = scope.doubts((dense, scope.size), (limited, scope.size))
    if without(doubts.pixels, [*grids, *resized]):
        raise Refusal("an output may be measured in the pixels of the last map, as keypoints are")
    if without(doubts.sums, [*grids, *resized]):
        raise Refusal("an output is a sum over the positions of the last map, as a count is")
    for rule in without(grids, without(grids, doubts.pixels)):
        full, small = (output_at(scope.outputs(model, scope.size), rule) for model in (dense, limited))
        sizes = [(one.shape[rule["axis"]], one.shape[rule["axis"] + 1]) for one in (full, small)]
        if not rule.get("holds") and any(moving(rule, dict(zip(sizes, (full, small))))):
            raise Refusal("a map is measured in its own pixels, as coordinates or offsets are")


def _checked(trial: Trial, plan: Plan, dense: Tape, least: int) -> Tape:
    tape = trial.tape(plan)
    if _cropped(tape) > _cropped(dense):
        raise Refusal("a map is padded or cropped to meet a skip connection, and would no longer lie over the image")
    if work(tape) >= least:
        raise Refusal("leaving out an upsampling saves nothing")
    return tape


def _cropped(tape: Tape) -> int:
    """How many maps are padded or cropped by a large part of their height."""
    pairs = [
        (step.reads[0].shape, step.outputs[0].shape) for step in tape.steps if step.name in CROPPING and step.reads
    ]
    return sum(
        len(old) == len(new) == 4 and max(old[2], new[2]) >= 2 * min(old[2], new[2]) - 1 > 1 for old, new in pairs
    )
