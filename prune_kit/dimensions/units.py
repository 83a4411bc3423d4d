"""Outputs whose values follow the size of the image, as a count, a density map or an optical flow does.

A network may have learnt its unit, and then no op tells of it. So this is measured on real images.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prune_kit.dimensions.scope import TOLERANCE, Refusal, Scope, Seen, output_at
from prune_kit.surgery.images import Size
from prune_kit.surgery.outputs import UNITS, Rule, grid, grid_axes

CELLS = 4  # a side. Maps are compared by their means over cells, since finer detail differs at each size.
MOST_CHANNELS = 128  # a map with more holds features
UNEXPLAINED = 0.25  # the most of a difference that may be left once a factor has been taken out
HEAT = 0.25  # a peak that is higher may be a confidence


def may_have_units(rule: Rule, seen: Seen) -> bool:
    """Whether the output with this rule for its grid is worth measuring."""
    shape = [shape for shape in seen.shapes if len(shape) == rule["ndim"]][rule["place"]]
    channels = math.prod(side for axis, side in enumerate(shape) if axis and axis not in grid_axes(rule))
    return not rule.get("holds") and channels <= MOST_CHANNELS


def with_units(
    scope: Scope, outputs: Sequence[Rule], model_for: Callable[[Size], nn.Module], full: Size, small: Size
) -> list[Rule]:
    """Those of the `outputs` that follow a side of the image, each with the `columns` that say how.

    Each is the rule of a grid, or of the kind "pixels" for a sum over positions.
    """

    def run(size: Size) -> list[Tensor]:
        values = scope.outputs(model_for(size), full, size)
        return [output_at(values, rule) for rule in outputs]

    runs, found = {full: run(full), small: run(small)}, []
    for index, rule in enumerate(outputs):
        if not any(moves := moving(rule, {size: runs[size][index] for size in (full, small)})):
            continue
        sides = (small[0], full[1]), (full[0], small[1])
        with suppress(Refusal):  # a model that takes only one aspect ratio can still show that it follows the area
            runs |= {size: run(size) for size in sides if size not in runs}
        found += _with_columns(rule, {size: values[index] for size, values in runs.items()}, moves)
    return found


def moving(rule: Rule, runs: dict[Size, Tensor]) -> list[bool]:
    """For each column, whether a factor near the scale or beyond it explains how it differs at the second size."""
    (full, values), (small, other) = runs.items()
    if rule["kind"] != "pixels" and not values.is_floating_point():  # labels
        return []
    wanted, ours = _columns(values, rule, full), _columns(other, rule, small)
    if wanted.shape != ours.shape:
        return []
    powers = (ours.norm(dim=1) / wanted.norm(dim=1)).log() / math.log(math.prod(small) / math.prod(full)) * 2
    left = (F.normalize(ours, eps=1e-30) - F.normalize(wanted, eps=1e-30)).square().sum(1)
    differences = (ours - wanted).square().sum(1) / (ours.norm(dim=1) * wanted.norm(dim=1))
    moves = powers.isfinite() & (powers.abs() > 1 - TOLERANCE) & (left < UNEXPLAINED * differences)
    if rule["kind"] != "pixels" and 0 <= values.min() <= values.max() <= 1:
        moves &= powers < 0  # probabilities fade where a smaller image hides their object, and have no unit
    return moves.tolist()


def _with_columns(rule: Rule, runs: dict[Size, Tensor], moves: Sequence[bool]) -> list[Rule]:
    """`runs` has the output at the full size, at the small one, and perhaps with only one side smaller."""
    full, small, *_ = runs
    norms = torch.stack([_columns(values, rule, size).norm(dim=1) for size, values in runs.items()])
    sides = (torch.tensor(list(runs), dtype=torch.double) / torch.tensor(full)).log()
    powers = (sides.pinverse() @ (norms / norms[0]).log().nan_to_num(0, 0, 0)).T.tolist()
    units = [
        next((unit for unit, known in UNITS.items() if math.dist(known, own) < TOLERANCE), "") if does else "-"
        for own, does in zip(powers, moves)
    ]
    # One class's logits among many may shrink with the image, which is the model's own error.
    if "" in units and (all(moves) or rule["kind"] == "pixels"):
        raise Refusal(
            "an output's values change with the size of the image, as a count or an offset may, but follow neither "
            "its sides nor its area"
        )
    columns = "".join(unit or "-" for unit in units)
    if set(columns) == {"A"} and rule["kind"] != "pixels" and HEAT < runs[small].max() < 2 * runs[full].max() <= 2.5:
        raise Refusal(
            "a map keeps both its sum and the height of its peaks for a smaller image, and an enlarged map can keep "
            "only one of them"
        )
    units_of: dict[str, Any] = {"columns": columns}
    if rule["kind"] != "pixels":
        units_of["along"] = _channel_axis(runs[full], rule)
    return [{**rule, **units_of}] if columns.strip("-") else []


def _channel_axis(values: Tensor, rule: Rule) -> int:
    """Counted from the end, which holds for a call with no batch axis too. It is 0 if there is none."""
    taken = () if rule["kind"] == "pixels" else grid_axes(rule)
    axes = [axis for axis in range(1, values.ndim) if axis not in taken and (values.shape[axis] > 1 or not taken)]
    return axes[-1] - values.ndim if axes else 0


def _columns(values: Tensor, rule: Rule, size: Size) -> Tensor:
    """A row for each channel, with its values for all samples and cells. Nothing in it depends on a grid's size."""
    axis, values = _channel_axis(values, rule), values.double().nan_to_num(0, 0, 0).cpu()
    channels, start = values.shape[axis] if axis else 1, axis + values.ndim
    if rule["kind"] == "tokens":
        values, start = values.unflatten(rule["axis"], grid(rule, size)), start + (start > rule["axis"])
    if rule["kind"] != "pixels":
        planes = values.movedim((rule["axis"], rule["axis"] + 1), (-2, -1))
        cells = F.adaptive_avg_pool2d(planes.flatten(0, -3), CELLS).unflatten(0, planes.shape[:-2])
        values = cells.movedim((-2, -1), (rule["axis"], rule["axis"] + 1))
    return (values.movedim(start, 0) if axis else values).reshape(channels, -1)
