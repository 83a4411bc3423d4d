"""One module of a model, run by itself at other sizes, to learn how its outputs follow the image."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prune_kit.dimensions.flow import may_be_pixels, may_be_sums
from prune_kit.graph.tape import Tape
from prune_kit.model.copying import map_tensors, scratch_copy
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example, training_calls
from prune_kit.model.modes import enter_training
from prune_kit.model.naming import named_modules
from prune_kit.model.nested import tensors_in
from prune_kit.surgery.equivalence import training_shapes
from prune_kit.surgery.images import Size, largest_image, listed, with_images_scaled
from prune_kit.surgery.outputs import DISTRIBUTIONS, Rule, grid, grid_axes
from prune_kit.surgery.plan import Plan

MOST_STRIDE, MOST_COLUMNS = 128, 512
TOLERANCE = 0.3  # of the way, in logarithms, from a value that stays to one that follows the side
ROUNDING = 0.02  # in the logarithm of a sum of probabilities, which may have half precision


class Refusal(Exception):
    """Says why a model can't work at a lower resolution."""


class Seen(NamedTuple):
    """The shapes of a module's outputs, for an image of one size."""

    size: Size
    shapes: list[torch.Size]


class Doubts(NamedTuple):
    """The places of the outputs that may be measured in pixels, and of those that may be sums over positions."""

    pixels: Sequence[Rule]
    sums: Sequence[Rule]


class Trial:
    """Whether the whole model still runs under a plan, and gives outputs of the same shapes."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        self.model, self.example = model, example
        self.training, _ = training_calls(example, copy := scratch_copy(model))
        self._training_shapes = training_shapes(copy, self.training)
        self._shapes = [tensor.shape for tensor in tensors_in(example.run(copy.eval()))]

    def edited(self, plan: Plan) -> nn.Module:
        plan.apply(model := scratch_copy(self.model))
        return model

    def tape(self, plan: Plan) -> Tape:
        """Raises a Refusal if anything is amiss."""
        model = self.edited(plan)
        try:
            tape = Tape(model, self.example)
            shapes = [tensor.shape for tensor in tensors_in(self.example.run(model))]
            in_training = training_shapes(model, self.training)
        except Exception as error:  # the user's forward can raise anything
            raise Refusal(f"it no longer runs ({first_line(error)})") from error
        if shapes != self._shapes:
            raise Refusal("its outputs change shape")
        if in_training != self._training_shapes:
            raise Refusal("its outputs in training change shape")
        return tape


class Scope:
    """The module `name`, with the arguments that it gets in eval mode or in `training`."""

    def __init__(self, name: str, arguments: Example, training: bool) -> None:
        self.name, self.training, self._arguments = name, training, arguments
        image = largest_image((arguments.args, arguments.kwargs))
        if image is None:
            raise Refusal(f"{name or 'the model'} is called with no batch of images or maps, [N, C, H, W]")
        self.size: Size = image.shape[2], image.shape[3]

    @classmethod
    def both(cls, trial: Trial, name: str) -> list[Scope]:
        """The module's scope in eval mode, and in training mode if the model runs in it."""
        model, calls = scratch_copy(trial.model), list[Example]()

        def note(_: nn.Module, args: Any, kwargs: Any) -> None:
            calls.append(Example(*map_tensors(torch.clone, (args, kwargs))))

        named_modules(model)[name].register_forward_pre_hook(note, with_kwargs=True, prepend=True)
        trial.example.run(model)
        scopes = [cls(name, calls[0], False)]
        calls.clear()
        training_shapes(model, trial.training)
        return scopes + [cls(name, call, True) for call in calls[:1]]

    def _at(self, *sizes: Size) -> Example:
        inputs = self._arguments.args, self._arguments.kwargs
        for size in sizes:
            image = largest_image(inputs)
            assert image is not None
            inputs = with_images_scaled(inputs, image, size) if image.shape[2:] != size else inputs
        return Example(*inputs, call=lambda module, *args, **kwargs: listed(module(*args, **kwargs)))

    def _module(self, model: nn.Module) -> nn.Module:
        enter_training(model) if self.training else model.eval()
        return named_modules(model)[self.name]

    def seen(self, model: nn.Module, size: Size) -> Seen:
        return Seen(size, [tensor.shape for tensor in self.outputs(model, size)])

    def outputs(self, model: nn.Module, *sizes: Size) -> list[Tensor]:
        """For the image after it has been resized to each of the `sizes` in turn."""
        try:
            return self._at(*sizes).run(self._module(model))
        except Exception as error:  # the user's forward can raise anything
            raise Refusal(f"at {sizes[-1][0]}×{sizes[-1][1]}, it no longer runs ({first_line(error)})") from error

    def with_distributions(self, rules: Sequence[Rule], *runs: tuple[nn.Module, Size]) -> list[Rule]:
        """The `rules`, with a mark on each grid that adds up to 1 in all these runs of a model at a size."""
        kinds = [set(DISTRIBUTIONS) for _ in rules]
        for model, size in runs:
            if any(kinds):
                outputs = self._at(size).run(self._module(model))
                for rule, own in zip(rules, kinds):
                    own &= _distributions(output_at(outputs, rule), grid_axes(rule))
        return [{**rule, "holds": min(own)} if own else rule for rule, own in zip(rules, kinds)]

    def doubts(self, *runs: tuple[nn.Module, Size]) -> Doubts:
        """The outputs that follow a size which differs between two runs."""
        tapes = [Tape(self._module(model), self._at(size)) for model, size in runs]
        places = _places([value.shape if value else torch.Size() for value in tapes[0].outputs])
        pixels = [place for place, may in zip(places, may_be_pixels(*tapes)) if may and place["ndim"]]
        # In training, a single number is a loss.
        sums = [
            place for place, may in zip(places, may_be_sums(*tapes)) if may and (place["ndim"] or not self.training)
        ]
        return Doubts(pixels, sums)

    def pixel_rules(self, model_for: Callable[[Size], nn.Module], small: Size, doubtful: Sequence[Rule]) -> list[Rule]:
        """For outputs that are measured in pixels. Such a value follows one side of the image, and not the other."""
        if not doubtful:
            return []
        full = self.size
        try:  # all three runs see the same detail, since each starts from the small image
            sizes = full, (small[0], full[1]), (full[0], small[1])
            runs = [self._at(small, size).run(self._module(model_for(size))) for size in sizes]
        except Exception as error:  # the user's forward can raise anything
            raise Refusal("an output may be measured in pixels, and the model takes no size that would tell") from error
        factors = small[0] / full[0], small[1] / full[1]
        found = [(place, _columns([output_at(run, place) for run in runs], factors)) for place in doubtful]
        return [{**place, "kind": "pixels", "columns": axes} for place, axes in found if axes.strip("-")]


def _columns(runs: Sequence[Tensor], factors: tuple[float, float]) -> str:
    """`runs` are an output at the full size, at a lower height, and at a lower width."""
    unclear = Refusal(
        "an output may be measured in pixels, as boxes are, and it neither stays the same nor follows a side of the "
        "image when that side changes"
    )
    if any(run.shape != runs[0].shape for run in runs) or runs[0].shape[-1] > MOST_COLUMNS:
        raise unclear
    columns = ""
    for full, *others in zip(*(run.reshape(-1, run.shape[-1]).T.cpu().double() for run in runs)):
        # The power of each side that the values follow. The larger values tell it best.
        large = full.abs() >= full.abs().median()
        ratios = [float((other[large] / full[large]).nan_to_num(1).median()) for other in others]
        powers = [math.log(max(ratio, 1e-9), factor) for ratio, factor in zip(ratios, factors)]
        axes = [
            axis for axis, own in {"-": (0, 0), "y": (1, 0), "x": (0, 1)}.items() if math.dist(own, powers) < TOLERANCE
        ]
        if not axes:
            raise unclear
        columns += axes[0]
    return columns


def _distributions(values: Tensor, axes: tuple[int, ...]) -> set[str]:
    """The ways in which the `values` can be read as distributions along these axes."""
    if not values.is_floating_point():
        return set()
    totals = values.float().log().logsumexp(axes), values.float().logsumexp(axes)
    return {kind for kind, total in zip(DISTRIBUTIONS, totals) if (total.abs() < ROUNDING).all()}


def _place(rule: Rule) -> dict[str, Any]:
    return {key: rule[key] for key in ("ndim", "place")}


def without(rules: Sequence[Rule], settled: Sequence[Rule]) -> list[Rule]:
    """Those of the `rules` that are for other outputs than the `settled` ones."""
    return [rule for rule in rules if _place(rule) not in map(_place, settled)]


def output_at(outputs: Sequence[Tensor], rule: Rule) -> Tensor:
    alike = [output for output in outputs if output.ndim == rule["ndim"]]
    if rule["place"] >= len(alike):
        raise Refusal("it returns fewer outputs for some calls than for the example")
    return alike[rule["place"]]


def _places(shapes: Sequence[torch.Size]) -> list[dict[str, Any]]:
    counts, places = Counter[int](), []
    for shape in shapes:
        places.append({"ndim": len(shape), "place": counts[len(shape)]})
        counts[len(shape)] += 1
    return places


def shape_rules(seen: Sequence[Seen], changed: Sequence[Seen] = ()) -> list[Rule]:
    """For each output whose shape follows the image in `seen`, or differs in `changed`, how its size comes about."""
    if any(
        [len(shape) for shape in one.shapes] != [len(shape) for shape in seen[0].shapes] for one in (*seen, *changed)
    ):
        raise Refusal("the number of its outputs follows the size of the image")
    rules: list[Rule] = []
    for index, (place, first) in enumerate(zip(_places(seen[0].shapes), seen[0].shapes)):
        others = [one.shapes[index] for one in changed or seen]
        if not (axes := [axis for axis, side in enumerate(first) if any(other[axis] != side for other in others)]):
            continue
        is_map = len(first) > 2 and len(axes) == 2 and axes[1] == axes[0] + 1 and axes[0] > 0
        is_tokens = len(first) > 2 and len(axes) == 1 and axes[0] > 0 and not changed
        for rule in _grids(seen[0].size, first[axes[0]], is_map) if is_map or is_tokens else ():
            sides = [(grid(rule, one.size), one.shapes[index][axes[0] : axes[-1] + 1]) for one in seen]
            if all(ours == theirs if is_map else math.prod(ours) == theirs[0] for ours, theirs in sides):
                rules.append(place | {"kind": "map" if is_map else "tokens", "axis": axes[0]} | rule)
                break
        else:
            other = next(other for other in others if other != first)
            raise Refusal(
                f"its outputs change shape, from {list(first[1:])} to {list(other[1:])} for a sample, and that is no "
                "plain grid over the image that could be enlarged again"
            )
    return rules


def _grids(size: Size, length: int, is_map: bool) -> Iterator[dict[str, int]]:
    """The likeliest first: a whole stride, with sides rounded up as padded convs do, and then with a lost border."""
    scale = length / size[0] if is_map else math.sqrt(length / math.prod(size))
    ratios = {Fraction(1, down) for down in range(1, MOST_STRIDE + 1)} | {Fraction(up) for up in range(2, 17)}

    def distance(ratio: Fraction) -> float:
        """A power of 2 wins over a neighbour that fits a small map just as well."""
        return abs(math.log(ratio / scale)) + 0.3 * ((ratio.numerator * ratio.denominator).bit_count() > 1)

    # A decoder rounds the sides to its stride on the way down, and multiplies them on the way up.
    for ratio, stride in product(sorted(ratios, key=distance)[:8], (1, 2, 4, 8, 16, 32)):
        up, down = ratio.numerator * stride, ratio.denominator * stride
        for offset in dict.fromkeys([down - 1, 0]) if stride > 1 else (down - 1, 0, *range(down, -min(size) // 3, -1)):
            yield {"up": up, "down": down, "offset": offset}


def with_example_scaled(example: Example, size: Size) -> Example | None:
    """The example with its image resized, or None if it holds no image."""
    inputs = example.args, dict(example.kwargs)
    if (image := largest_image(inputs)) is None:
        return None
    args, kwargs = with_images_scaled(inputs, image, size)
    return replace(example, args=args, kwargs=kwargs)
