"""The dimension "resolution": the smaller sizes at which a model can work on its image, and the edits for each."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

from torch import nn

from prune_kit.calibration.batches import Batches
from prune_kit.dimensions.dimension import Dimension, Ladder, Level, Specimen, Summary
from prune_kit.dimensions.flow import downstream, layer_steps, may_be_pixels, may_be_sums, modules_around, work
from prune_kit.dimensions.positions import position_tables, size_attributes
from prune_kit.dimensions.scope import Refusal, Scope, Seen, Trial, shape_rules, with_example_scaled, without
from prune_kit.dimensions.units import may_have_units, with_units
from prune_kit.graph.tape import ModuleCall, Value
from prune_kit.model.naming import is_within, named_modules, plain_name, relative_name
from prune_kit.model.samples import rows_of
from prune_kit.surgery.edits import Resample, Resize, ResizeAround, SetAttribute
from prune_kit.surgery.images import Size
from prune_kit.surgery.outputs import Rule
from prune_kit.surgery.plan import Plan, module_edits
from prune_kit.tasks.augmentation import MOST_COLOURS

SMALLEST_SIDE, SMALLEST_SHARE = 6, 0.25
LARGER_SIZES = (1, 2, 4)  # steps up from the size that is enough alone
SAMPLES = 8  # on which the units of the outputs are measured
Resizing = Resize | ResizeAround


class Resolution(Dimension):
    """Resizes the input image inside the model. A level is a height and a width."""

    option, key, state_key = "resolution", "resolution", "size"
    is_live = is_baseline = True

    def __init__(self, specimen: Specimen) -> None:
        self._plans: dict[Size, Plan] = {}
        self._doubtful: list[list[Rule]] = []  # in eval mode and in training, the outputs that real images must settle
        self._rules: dict[str, Any] = {}  # the fields of each ResizeAround, where those images changed them
        self._fault: str | None = None
        try:
            self._plans = (finder := _Finder(specimen)).plans()
            self._doubtful, self._stored = finder.doubtful, finder.stored
        except Refusal as refusal:
            self.refuse(str(refusal))

    @property
    def _image(self) -> Size:
        """The size that the model is called with."""
        return next(edit.before for edit in self._plans[self.deepest].edits if isinstance(edit, Resizing))

    @property
    def deepest(self) -> Level:
        return min(self._plans, key=math.prod, default=None)

    def ladder(self, batches: Batches, cost: Callable[[Level], float], idle: Collection[str]) -> Ladder:
        if any(self._doubtful):
            try:
                self._measure_units(batches)
            except Refusal as refusal:
                self._fault = f"The resolution can't be cut: {refusal}."
                warnings.warn(self._fault, stacklevel=1)
            self._doubtful = []
        sizes = [] if self._fault else sorted(self._plans, key=math.prod, reverse=True)
        return Ladder({size: math.prod(size) / math.prod(self._image) for size in sizes}, LARGER_SIZES)

    def _measure_units(self, batches: Batches) -> None:
        """The example may be noise, on which a network counts nothing and sees nothing move."""
        full, trial = self._image, Trial(batches.reference, rows_of(batches.first, slice(SAMPLES)))
        half = _half(self._plans, full)
        edit = next(edit for edit in self._plans[half].edits if isinstance(edit, ResizeAround))

        @cache
        def model_for(size: Size) -> nn.Module:
            return trial.edited(self._stored(size))

        scopes = zip(Scope.both(trial, edit.name), self._doubtful)
        found = [with_units(scope, outputs, model_for, full, half) for scope, outputs in scopes]
        if any(found):
            pairs = {"outputs": found[0], "training_outputs": found[-1]}.items()
            self._rules = {key: (*own, *without(getattr(edit, key), own)) for key, own in pairs}

    def plan(self, level: Level) -> Plan:
        if self._fault:  # only a target that nothing else reaches still asks for a level
            raise ValueError(f"{self._fault} Without it, the target is out of reach.")
        edits = self._plans[level].edits
        return Plan(tuple(replace(one, **self._rules) if isinstance(one, ResizeAround) else one for one in edits))

    def to_state(self, level: Level) -> Any:
        """Another rank, or a resumed run, measures nothing."""
        return {"size": level, **self._rules} if self._rules else level

    def from_state(self, saved: Any, applied: Plan) -> Level:
        if isinstance(saved, Mapping):
            saved, self._rules = saved["size"], {key: saved[key] for key in ("outputs", "training_outputs")}
        # An earlier release may have put the resize on another module, and its run goes on as it began.
        edits = tuple(edit for edit in applied.edits if isinstance(edit, Resample | SetAttribute | Resizing))
        if not (self._plans and (edits or saved in self._plans)):
            raise LookupError("the resolution")
        if edits:
            self._plans[saved] = Plan(edits)
        return saved

    def summary(self, level: Level, removed: Collection[str]) -> Summary:
        if not self._plans:
            return None
        return {"dense": list(self._image), "kept": list(level or self._image), "minimum": list(self.deepest)}

    def phrase(self, level: Level) -> str:
        return f"images of {_text(level)}"

    @staticmethod
    def describe(summary: Summary) -> str | None:
        if summary["kept"] == summary["dense"]:
            return None
        return f"Images are resized inside the model, from {_text(summary['dense'])} to {_text(summary['kept'])}."

    @staticmethod
    def describe_reach(summary: Summary) -> str:
        return f"The image, {_text(summary['dense'])}, can be resized down to {_text(summary['minimum'])}."


def _text(size: Sequence[int]) -> str:
    return f"{size[0]} × {size[1]}"


class _Finder:
    """Learns the sizes from the innermost module that holds all the layers that see the image.

    The resize then goes on the innermost module where it does as much, since every call of the model passes there.
    Where the outputs have to be brought back, it goes around that whole network.
    """

    def __init__(self, specimen: Specimen) -> None:
        self._model, self._tape, outside = specimen.model, specimen.tape, specimen.example.outside
        tape = self._tape
        calls = [call for call in tape.calls if _images(call) and not is_within(plain_name(call.name), outside)]
        steps = downstream(tape, (image for call in calls for image in _images(call)))
        if not (layers := layer_steps(tape, steps, outside)):
            raise Refusal(
                f"no module is called with a batch of images, [N, C, H, W], of over {SMALLEST_SIDE} pixels a side"
            )
        around = {index: modules_around(tape, index) for index in steps}
        self._image_steps, self._first_layer = steps, next(iter(around[layers[0]]), "")
        modules, running = named_modules(self._model), {name for names in around.values() for name in names}
        self._modules = {name: module for name, module in modules.items() if name in running}
        self._earlier = next((edit for edit in module_edits(self._model).edits if isinstance(edit, Resizing)), None)
        self._given = {plain_name(call.name): _images(call)[0].shape[2:] for call in reversed(calls)}
        self._chain = [name for name in around[layers[0]] if name in self._given]
        self._wholes = [name for name in self._chain if all(name in around[index] for index in layers)]
        if not self._chain:
            raise Refusal("its first layer lies in no module that is called with the image")
        self._trial = Trial(self._model, specimen.example)
        self.doubtful: list[list[Rule]] = []
        """For each scope, the outputs whose values may follow the size of the image."""

    def plans(self) -> dict[Size, Plan]:
        refusals = []
        for name in [self._earlier.name] if self._earlier else self._wholes or self._chain[-1:]:
            self._scopes = Scope.both(self._trial, name)
            self._now = self._earlier.after if self._earlier else self._scopes[0].size
            tables = position_tables(self._model, self._tape, self._now, self._image_steps)
            for self._tables, self._sets_attributes in [(tables, True)] * bool(tables) + [([], False), ([], True)]:
                try:
                    return self._again(self._earlier) if self._earlier else self._afresh(name)
                except Refusal as refusal:
                    refusals.append(refusal)
        # An attempt that ran at all gives a more useful reason than one that didn't.
        raise min(refusals, key=lambda refusal: "no longer runs" in str(refusal))

    def stored(self, size: Size) -> Plan:
        """What the model has stored for its size of image."""
        if size == self._now:
            return Plan()
        tables = [replace(table, after=_scaled(table.before, self._now, size)) for table in self._tables]
        return Plan((*tables, *(size_attributes(self._modules, self._now, size, tables) * self._sets_attributes)))

    def _again(self, earlier: Resizing) -> dict[Size, Plan]:
        return self._checked(earlier, _smaller(self._now, self._tables, earlier.multiple), thoroughly=True)

    def _afresh(self, name: str) -> dict[Size, Plan]:
        dense, scope = self._trial.edited(Plan()), self._scopes[0]

        def model_for(size: Size) -> nn.Module:
            return self._trial.edited(plan) if (plan := self.stored(size)).edits else dense

        own = scope.seen(dense, scope.size)
        multiple, odd = (1, []) if self._sets_attributes else _needed_multiple(scope, dense, own)
        seen, refusal = [], Refusal("it is too small already")
        for size in (wanted := _smaller(self._now, self._tables, multiple)):
            try:
                seen.append(scope.seen(model_for(size), size))
            except Refusal as error:
                refusal = error
        if not (sizes := [one.size for one in seen]):
            raise refusal
        if self._tables:
            multiple = _patch(self._now, self._tables)
        elif len(sizes) < len(wanted):
            multiple = math.gcd(*self._now, *(side for size in sizes for side in size))
        half = _half(sizes, self._now)
        if not any(value and len(value.shape) > 3 and max(value.shape[2:]) > 1 for value in self._tape.outputs):
            with suppress(Refusal):
                return self._on_a_stem(name, sizes, half, multiple)
        rules, doubtful = [], []
        for scope in self._scopes:
            few = [one.size for one in (*odd, seen[0], seen[-1])] if scope.training else []
            all_seen = [scope.seen(model_for(size), size) for size in (scope.size, *few)] if few else [own, *odd, *seen]
            found = scope.with_distributions(shape_rules(all_seen), (model_for(half), half), (dense, scope.size))
            doubts = scope.doubts((model_for(half), half), (dense, scope.size))
            rules.append((*found, *scope.pixel_rules(model_for, half, without(doubts.pixels, found))))
            doubtful.append([rule for rule in found if may_have_units(rule, all_seen[0])])
            doubtful[-1] += [{**place, "kind": "pixels"} for place in without(doubts.sums, rules[-1])]
        if name not in self._wholes:
            raise Refusal("its outputs follow the size of the image, and no single module holds all its layers")
        guarded = relative_name(self._first_layer, name) or ""
        plans = self._checked(ResizeAround(name, guarded, rules[0], rules[-1], self._now, half, multiple), sizes)
        self.doubtful = doubtful
        return plans

    def _on_a_stem(self, network: str, sizes: Sequence[Size], half: Size, multiple: int) -> dict[Size, Plan]:
        """For a model whose outputs need no bringing back."""

        def plan(name: str) -> Plan:
            return self.stored(half) + Plan((Resize(name, self._now, half, multiple),))

        stems = self._chain[: self._chain.index(network) + (network not in self._wholes)]
        least, wide = work(self._trial.tape(plan(network))), (self._now[0], 2 * self._now[1])
        # A caller may hand in an image that is small already, or of any other size that the dense model takes.
        others = [half, wide] if self._takes(Plan(), wide) else [half]
        for name in (name for name in stems if self._given[name] == self._now):
            with suppress(Refusal):
                tape = self._trial.tape(plan(name))
                follows = any(may_be_pixels(tape, self._tape)) or any(may_be_sums(tape, self._tape))
                if work(tape) <= least and not follows and all(self._takes(plan(name), size) for size in others):
                    return self._checked(Resize(name, self._now, half, multiple), sizes)
        raise Refusal

    def _takes(self, plan: Plan, size: Size) -> bool:
        try:
            (with_example_scaled(self._trial.example, size) or self._trial.example).run(self._trial.edited(plan))
        except Exception:  # the user's forward can raise anything
            return False
        return True

    def _checked(self, edit: Resizing, sizes: Sequence[Size], thoroughly: bool = False) -> dict[Size, Plan]:
        """The plans under which the whole model runs. If the two ends do, so do the sizes in between."""
        plans = {size: self.stored(size) + Plan((replace(edit, after=size),)) for size in sizes}
        refusal, saves = Refusal("it is too small already"), False
        for size in sizes if thoroughly else dict.fromkeys([sizes[0], sizes[-1]]):
            try:
                saves |= work(self._trial.tape(plans[size])) < work(self._tape)
            except Refusal as error:
                if not thoroughly:
                    return self._checked(edit, sizes, thoroughly=True)
                refusal = Refusal(f"at {size[0]}×{size[1]}, {error}")
                del plans[size]
        if plans and not saves:
            raise Refusal("a smaller image saves nothing, as where the model resizes it again")
        if not plans:
            raise refusal
        return plans


def _images(call: ModuleCall) -> list[Value]:
    values = [value for value in call.inputs if value and len(value.shape) == 4]
    values = [value for value in values if value.is_float or value.bytes == value.shape.numel()]
    return [value for value in values if value.shape[1] <= MOST_COLOURS and min(value.shape[2:]) > SMALLEST_SIDE]


def _needed_multiple(scope: Scope, model: nn.Module, own: Seen) -> tuple[int, list[Seen]]:
    """The stride that the sides must be multiples of, as a decoder needs, and what has shown on the way to it."""
    seen, maps = [], any(len(shape) > 3 for shape in own.shapes)
    for multiple in (2**power for power in range(8) if 2 ** (power + 1) <= min(own.size)):
        height, width = (((side // multiple - 2) | 1) * multiple for side in own.size)  # an odd multiple
        with suppress(Refusal):
            rules = shape_rules([own, latest := scope.seen(model, (height, width))])
            seen.append(latest)
            # A map that keeps its size for a smaller image has been rounded up to a stride, or is always that size.
            if all(math.gcd(rule["up"], rule["down"]) == 1 for rule in rules) and (rules or not maps):
                return multiple, seen
    return 1, seen


def _half(sizes: Iterable[Size], full: Size) -> Size:
    return min(sizes, key=lambda size: abs(max(a / b for a, b in zip(size, full)) - 0.5))


def _scaled(grid: Size, before: Size, after: Size) -> Size:
    return grid[0] * after[0] // before[0], grid[1] * after[1] // before[1]


def _patch(size: Size, tables: Sequence[Resample]) -> int:
    return math.lcm(*(size[0] // table.before[0] for table in tables))


def _smaller(now: Size, tables: Sequence[Resample], multiple: int) -> list[Size]:
    """In whole patches or strides, or else in even steps of about a twentieth. The largest comes first."""
    short = min(now)
    fine = 2 ** max(short.bit_length() - 5, 1)
    step = _patch(now, tables) if tables else math.lcm(fine, multiple)
    least = max(SMALLEST_SIDE, math.ceil(SMALLEST_SHARE * short))

    def along(full: int) -> list[Size]:
        stride = step * (full // short)
        sides = range((full - 1) // stride * stride, math.ceil(least * full / short) - 1, -stride)
        return [
            (round(now[0] * side / full / step) * step, round(now[1] * side / full / step) * step) for side in sides
        ]

    # Where the steps are coarse, the height may also go one step ahead of the width. Where they are fine, the longer
    # side takes each of its own, or it would jump by two at times, and the model come out much faster than was asked.
    sizes = along(short)
    halfway = [(lower[0], upper[1]) for upper, lower in pairwise([now, *sizes])]
    sizes += halfway if tables or step > fine else along(max(now))
    fitting = {size for size in sizes if size[0] <= now[0] and size[1] <= now[1]}
    return sorted(fitting - {now}, key=math.prod, reverse=True)
