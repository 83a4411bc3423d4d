"""Bringing a module's outputs back to the caller's size and pixels.

A rule is a dict of plain values. It is for the output with `ndim` axes that has `place` others like it before it, so
that a loss in front of the outputs, or hidden states after them, change nothing. Its `kind` is one of these:

- "map": `axis` and the next are a grid whose sides are `(side + offset) // down * up`, for the sides of the image.
- "tokens": `axis` is such a grid, flattened.
- "pixels": `columns` has one of `UNITS` for each entry of the last axis.

A grid that is a distribution over its positions, as a heat map may be, also has `holds`: one of `DISTRIBUTIONS`.
One whose values follow the size of the image has `columns` too, for the axis `along`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from prune_kit.surgery.images import Size, listed, mapped, scaled_map
from prune_kit.surgery.low_resolution import SLACK

Rule = Mapping[str, Any]
DISTRIBUTIONS = ("probabilities", "log-probabilities")
# The powers of the image's height and width that a value follows: "a" as a sum over pixels, and "A" as a density.
UNITS = {"-": (0, 0), "y": (1, 0), "x": (0, 1), "a": (1, 1), "Y": (-1, 0), "X": (0, -1), "A": (-1, -1)}


def grid(rule: Rule, size: Sequence[int]) -> Size:
    height, width = ((side + rule["offset"]) // rule["down"] * rule["up"] for side in size)
    return height, width


def restored(output: Any, rules: Sequence[Rule], given: Size, used: Size, limit: Size | None) -> Any:
    """`output`, which came from an image of the size `used`, as it would be for the size `given`.

    `limit` is the size at which a decoder has stopped, if it left out upsamplings.
    """
    if not rules:
        return output
    ranks = [tensor.ndim for tensor in listed(output)]
    seen: list[int] = []
    # A call may return a map with other axes than the example did: squeezed for a single image, or as labels.
    spare = [rule for rule in rules if rule["kind"] == "map" and rule["place"] >= ranks.count(rule["ndim"])]

    def restore(tensor: Tensor) -> Tensor:
        place = seen.count(tensor.ndim)
        seen.append(tensor.ndim)
        for rule in rules:
            if rule["ndim"] == tensor.ndim and rule["place"] == place:
                return _restored(tensor, rule, given, used)
        for rule in spare:
            if tensor.ndim > 1 and _ends_in(tensor, grid(rule, used), limit):
                return _enlarged_anew(tensor, rule, given, used)
        return tensor

    return mapped(output, restore)


def _ends_in(values: Tensor, size: Size, limit: Size | None) -> bool:
    """Whether the last two axes are a grid of this size, or of about the `limit` if that is smaller."""
    height, width = values.shape[-2], values.shape[-1]
    if limit and limit[0] < size[0]:
        return limit[0] / SLACK < height <= SLACK * limit[0] and limit[1] / SLACK < width <= SLACK * limit[1]
    return height == size[0] and width == size[1]


def _enlarged_anew(values: Tensor, rule: Rule, given: Size, used: Size) -> Tensor:
    """By a rule that was made for another number of axes."""
    if not values.is_floating_point():
        return scaled_map(values[None], grid(rule, given))[0]
    large = scaled_map(_in_units(values, rule, given, used)[None], grid(rule, given))[0]
    return _normalised(large, {**rule, "axis": values.ndim - 2})


def _restored(values: Tensor, rule: Rule, given: Size, used: Size) -> Tensor:
    if rule["kind"] == "pixels":
        scaled = _in_units(values, rule, given, used)
        return scaled if values.is_floating_point() else scaled.round().to(values.dtype)
    axis, small = rule["axis"], grid(rule, used)
    if rule["kind"] == "map":
        return _normalised(_enlarged(_in_units(values, rule, given, used), axis, grid(rule, given)), rule)
    if values.shape[axis] != small[0] * small[1]:  # this call returns something else in that place
        return values
    values = _in_units(values, rule, given, used)
    return _normalised(_enlarged(values.unflatten(axis, small), axis, grid(rule, given)).flatten(axis, axis + 1), rule)


def _in_units(values: Tensor, rule: Rule, given: Size, used: Size) -> Tensor:
    if not (columns := rule.get("columns")):
        return values
    factors, axis = {unit: _factor(UNITS[unit], given, used) for unit in columns}, rule.get("along", -1)
    if columns == columns[0] * len(columns):  # the last axis may then be the batch, or count what was found
        return values * factors[columns[0]]
    if values.ndim < -axis or values.shape[axis] != len(columns):
        count = values.shape[axis] if values.ndim >= -axis else 1
        raise RuntimeError(
            f"An output in pixels has {count} columns, and had {len(columns)} when the model was pruned, "
            "so it can't be scaled back. Prune with an example of this call, or without the dimension 'resolution'."
        )
    # A tensor of the factors would be copied from the host, which a CUDA graph can't hold.
    return torch.stack([one * factors[unit] for one, unit in zip(values.unbind(axis), columns)], axis)


def _factor(powers: tuple[int, int], given: Size, used: Size) -> float:
    """With no `**`, since the sizes may be a trace's symbols."""
    above = below = 1
    for power, ours, theirs in zip(powers, used, given):
        if power:
            above, below = (above * theirs, below * ours) if power > 0 else (above * ours, below * theirs)
    return above / below


def grid_axes(rule: Rule) -> tuple[int, ...]:
    return (rule["axis"], rule["axis"] + 1) if rule["kind"] == "map" else (rule["axis"],)


def _normalised(values: Tensor, rule: Rule) -> Tensor:
    """An enlarged distribution has more positions, so it would no longer add up to 1."""
    if not rule.get("holds"):
        return values
    if rule["holds"] == "probabilities":
        return values / values.sum(grid_axes(rule), keepdim=True)
    return values - values.logsumexp(grid_axes(rule), keepdim=True)


def _enlarged(values: Tensor, axis: int, size: Size) -> Tensor:
    if axis == values.ndim - 2:
        return scaled_map(values, size)
    return scaled_map(values.movedim((axis, axis + 1), (-2, -1)), size).movedim((-2, -1), (axis, axis + 1))


def is_rule(rule: Any) -> bool:
    """Whether a file's rule is one that can be followed."""
    if not isinstance(rule, dict) or rule.get("kind") not in ("map", "tokens", "pixels"):
        return False
    columns, along = rule.get("columns", None if rule["kind"] == "pixels" else "-"), rule.get("along", -1)
    fits = isinstance(columns, str) and set() < set(columns) <= set(UNITS) and type(along) is int and along <= 0
    if rule["kind"] != "pixels":
        fits = (
            fits
            and all(type(rule.get(key)) is int for key in ("axis", "up", "down", "offset"))
            and min(rule["up"], rule["down"]) > 0
            and rule.get("holds") in (None, *DISTRIBUTIONS)
        )
    return fits and all(type(rule.get(key)) is int for key in ("ndim", "place"))
