"""Whether saved tensors can be a cut of a model, and what follows from their shapes where no record says so."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction

from torch import nn

from prune_kit.compat.configs import counts_in_config
from prune_kit.compat.pytorch import Conv, own_children, own_parameters
from prune_kit.graph.attributes import COUNTS_COPIES, COUNTS_HEADS
from prune_kit.graph.layer_rules import drops_whole_groups
from prune_kit.model.naming import named_modules, named_tensors
from prune_kit.surgery.edits import SetAttribute
from prune_kit.surgery.tensors import dense_shapes

Shapes = Mapping[str, Sequence[int]]
_Change = tuple[int, int]  # a width before and after
_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")


def conv_groups(model: nn.Module, shapes: Shapes) -> dict[str, int]:
    """The number of groups that each conv has once its weight has the new shape, by the rule that cut it."""
    found = {}
    for name, module in named_modules(model).items():
        if isinstance(module, Conv) and len(after := shapes.get(_key(name, "weight"), ())) > 1:
            before, groups = module.weight.shape, module.groups
            drops = drops_whole_groups(before, groups) and after[1] == before[1] and after[0] * groups % before[0] == 0
            found[name] = after[0] * groups // before[0] if drops else groups
    return found


def following_numbers(model: nn.Module, shapes: Shapes) -> list[SetAttribute]:
    """What a module's own counts of heads and channels become, once its tensors have these `shapes`."""
    tensors, edits = named_tensors(model), []
    for name, module in named_modules(model).items():
        if type(module).__module__.startswith("torch.") or isinstance(module, Conv | nn.Linear | nn.MultiheadAttention):
            continue  # their sizes follow their tensors anyway
        numbers = {key: value for key, value in vars(module).items() if type(value) is int and value > 0}
        numbers |= counts_in_config(module)
        heads = {key: value for key, value in numbers.items() if COUNTS_HEADS.search(key)}
        weights = [_key(name, f"{child}.weight") for child in own_children(module)]
        sides = [
            pair for key in weights if key in shapes and key in tensors for pair in zip(tensors[key].shape, shapes[key])
        ]
        if fewer := _with_fewer_query_heads(numbers, heads, sides):
            edits += [SetAttribute(name, key, value) for key, value in fewer.items()]
            continue
        keys = weights if heads else [_key(name, "bias")]
        groups = _norm_groups(module)
        keys += [_key(name, "weight")] if groups else []
        changes = {
            pair for key in keys if key in shapes and key in tensors for pair in zip(tensors[key].shape, shapes[key])
        }
        cuts = {(old, new) for old, new in changes if new != old}
        if heads:  # they lie in a layer as wide as the module's input, or as their number times their size
            widths = {old for old, _ in changes - cuts} | {a * b for a in heads.values() for b in numbers.values()}
            cuts = {(old, new) for old, new in cuts if old in widths}
        if len(fractions := {Fraction(new, old) for old, new in cuts}) == 1:
            fraction = fractions.pop()
            counts = [*heads, *groups]
            values = {key: value * fraction for key, value in numbers.items() if key in counts or value in dict(cuts)}
            if all(value.denominator == 1 for value in values.values()):
                edits += [SetAttribute(name, key, int(value)) for key, value in values.items()]
    return edits


def _with_fewer_query_heads(
    numbers: Mapping[str, int], heads: Mapping[str, int], sides: list[_Change]
) -> dict[str, int]:
    """The new numbers of attention that kept its key-value heads. Its queries and its output then lost equally much."""
    copies = {key: value for key, value in numbers.items() if COUNTS_COPIES.search(key) and value > 1}
    cuts = sorted((old, new) for old, new in sides if new != old)
    is_grouped = len(set(heads.values())) > 1 or (copies and (heads or any("head" in key for key in numbers)))
    if not is_grouped or len(cuts) != 2 or len({old - new for old, new in cuts}) > 1:
        return {}
    (old, new), most = cuts[0], max(heads.values(), default=0)
    counts = copies | {key: value for key, value in numbers.items() if value == old or heads.get(key) == most}
    if any(value * new % old for value in counts.values()):
        return {}
    return {key: value * new // old for key, value in counts.items()}


def _norm_groups(module: nn.Module) -> list[str]:
    """The attributes in which a norm counts its groups. A conv, whose weight is a matrix at least, is no norm."""
    if any(weight is not None and sum(n > 1 for n in weight.shape) > 1 for weight in own_parameters(module).values()):
        return []
    names = ("num_groups", "groups") if "norm" in type(module).__name__.lower() else ("num_groups",)
    return [name for name in names if type(count := vars(module).get(name)) is int and count > 1]


def unknown_groups(model: nn.Module, recorded: Collection[str]) -> list[str]:
    """The norms whose number of groups shows in no tensor. Any number that divides the width would run."""
    return [
        name
        for name, module in named_modules(model).items()
        if _norm_groups(module) and next(module.parameters(), None) is None and name not in recorded
    ]


def misfit(model: nn.Module, shapes: Shapes, recorded: Shapes, groups: Mapping[str, int]) -> str | None:
    """Why tensors of these `shapes` are no cut of `model`. `recorded` has their shapes before pruning, where known."""
    full = dense_shapes(model)
    origins = {name: tuple(recorded.get(name, shape)) for name, shape in shapes.items()}
    # A tensor with no record of a cut may have been cut all the same: it was made afterwards, or saved by others.
    odd = [name for name, origin in origins.items() if origin != full[name]]
    if any(origins[name] != tuple(shapes[name]) for name in odd):
        return "before pruning, " + _differs(odd[0], origins, full)
    for name in odd:
        if len(shapes[name]) != len(full[name]) or not all(
            0 < new <= old for new, old in zip(shapes[name], full[name])
        ):
            return _differs(name, shapes, full)
    return _misfit_of_layers(model, {**full, **shapes}, odd, groups) if odd else None


def _misfit_of_layers(model: nn.Module, shapes: Shapes, odd: list[str], groups: Mapping[str, int]) -> str | None:
    """With no input to run, only the shapes can tell a cut from another stem, another head or a broken layer."""
    full = dense_shapes(model)
    inputs: dict[str, _Change] = {}
    outputs: dict[str, _Change] = {}
    for name, module in named_modules(model).items():
        vectors = [key for key in (_key(name, tensor) for tensor in _PER_CHANNEL) if len(full.get(key, ())) == 1]
        widths = {(full[key][0], shapes[key][0]) for key in vectors}
        if isinstance(module, Conv | nn.Linear) and (weight := _key(name, "weight")) in full:
            before, after = vars(module).get("groups", 1), groups.get(name, 1)
            if tuple(shapes[weight][2:]) != full[weight][2:] or shapes[weight][0] % after:
                return _differs(weight, shapes, full)
            rows, columns = (full[weight][0], shapes[weight][0]), (full[weight][1] * before, shapes[weight][1] * after)
            inputs[weight], outputs[weight] = (rows, columns) if vars(module).get("transposed") else (columns, rows)
            widths.add(outputs[weight])
        if len(widths) > len(dict(widths)):
            return f"the tensors of its {name or 'model'} disagree on the number of channels"
    tables = [name for name in full if name not in inputs and len(full[name]) > 1]  # embeddings, custom layers
    others = [change for name in tables for change in zip(full[name], shapes[name])]
    # Pruning leaves a model's inputs and outputs whole, so a cut at either end must meet another layer's.
    for place, side, opposite in ((0, inputs, outputs), (-1, outputs, inputs)):
        if side and (name := list(side)[place]) in odd:
            partners = [*others, *(change for layer, change in opposite.items() if layer != name)]
            if not _is_met(side[name], partners, math.gcd(*(old for layer, (old, _) in side.items() if layer != name))):
                return _differs(name, shapes, full)
    if not all(any(new < old for old, new in [*side.values(), *others]) for side in (inputs, outputs)):
        return f"its {odd[0]} is narrower than the model's, and no layer next to it is"
    return None


def _is_met(change: _Change, partners: Sequence[_Change], step: int) -> bool:
    """In proportion, as through a flatten or a chunk, or within a concat whose other parts are multiples of `step`."""
    old, new = change
    for before, after in partners:
        if after * old == new * before and max(old, before) % min(old, before) == 0:
            return True
        if before > old and before - after >= old - new and (before - old) % (step or 1) == 0:
            return True
    return new == old


def _differs(name: str, shapes: Shapes, full: Shapes) -> str:
    return f"its {name} has shape {list(shapes[name])}, and the model's has {list(full[name])}"


def _key(module: str, tensor: str) -> str:
    return f"{module}.{tensor}".removeprefix(".")
