"""The options that `Pruner`, `prune` and the callback share, checked before anything else happens."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.calibration.budget import EFFORTS
from prune_kit.dimensions import KINDS, PORTABLE, Dimension
from prune_kit.importance.criteria import CRITERIA, criterion_for
from prune_kit.model.naming import Pattern, nearest
from prune_kit.runtimes.runtime import Runtime, RuntimeOption
from prune_kit.tasks.inference import TaskOption, check_task

TARGETS = ("keep_macs", "keep_params", "speedup", "sparsity")
GRANULARITIES = ("channel", "kernel", "weight", "2:4")
WIDTHS = ("channels", "heads")  # the default, which keeps every module and state_dict key
DIMENSIONS = (*WIDTHS, *sorted({kind.option for kind in KINDS}))
YAML_2_4 = 2 * 60 + 4  # YAML 1.1 reads an unquoted 2:4 as minutes and seconds


@dataclass(frozen=True, kw_only=True)
class Options:
    """The shared options, with their defaults. `help()` of each entry point quotes the entries below.

    Args:
        keep_macs: Target: the fraction of multiply-accumulates to keep. Give exactly one target.
        keep_params: Target: the fraction of parameters to keep.
        speedup: Target: a measured speed-up, such as 1.5.
        sparsity: Target: the fraction of channels, kernels or weights to remove.
        granularity: What is removed together: "channel", "kernel", "weight" or "2:4". Only channels change shapes.
        criterion: "l1", "second_order", "l2", "lamp", "taylor", "bn_scale", "fpgm", "random", or a function from a
            weight to its scores. By default "second_order" with calibration, and "l1" without.
        scope: Whether each layer loses the same fraction ("layer"), or all compete ("global").
        ignore: Name globs or types of modules to leave whole.
        round_to: Keep widths at multiples of this. By default 8, or less where the target needs it.
        min_channels: The fewest channels that any layer keeps.
        max_sparsity: The largest fraction that a layer may lose, or a dict of those by glob or type.
        runtime: Where a speed-up is timed: "eager", "cuda_graph", "compile", "onnxruntime", a function or a `Runtime`.
        dimensions: What may be cut: "all", or a list out of "channels", "heads", "blocks", "resolution" and
            "upsampling". The last three need calibration.
        recover: Steps of label-free distillation after a calibrated cut, or 0 for none. By default `effort` decides.
        task: What the outputs mean: "classification", "segmentation", "detection", "tokens", "embedding" or
            "regression". Also a dict of those by output name, or a function `loss(pruned, dense)`. Inferred by default.
        effort: How much work a calibrated cut may take: "quick", "normal" or "thorough".
        portable: Make only cuts that a Hugging Face config can describe, so that plain transformers opens the result.
    """

    keep_macs: float | None = None
    keep_params: float | None = None
    speedup: float | None = None
    sparsity: float | None = None
    granularity: str = "channel"
    criterion: str | Callable[[Tensor], Tensor] | None = None
    scope: str | None = None
    ignore: Sequence[Pattern] = ()
    round_to: int | None = None
    min_channels: int = 1
    max_sparsity: float | Mapping[Any, float] | None = None
    runtime: RuntimeOption = "eager"
    dimensions: tuple[str, ...] = WIDTHS
    recover: int | None = None
    task: TaskOption = None
    effort: str = "normal"
    portable: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        known = [field.name for field in dataclasses.fields(cls)]
        for key in given.keys() - known:
            raise TypeError(f"Unknown option {key!r}. Nearest: {nearest(key, known)}.")
        options = dict(given)
        if options.get("granularity") == YAML_2_4:
            options["granularity"] = "2:4"
        ignore = options.get("ignore") or ()
        options["ignore"] = tuple(ignore) if isinstance(ignore, list | tuple | set) else (ignore,)
        options["dimensions"] = _dimensions(options.get("dimensions"))
        if options.get("granularity") == "2:4" and all(options.get(target) is None for target in TARGETS):
            options["sparsity"] = 0.5
        return cls(**options)

    def __post_init__(self) -> None:
        _check_choice("granularity", self.granularity, GRANULARITIES)
        self._check_target()
        if self.criterion is not None and not callable(self.criterion):
            _check_choice("criterion", self.criterion, list(CRITERIA))
        check_task(self.task)
        _check_choice("effort", self.effort, list(EFFORTS))
        if self.scope is not None:
            _check_choice("scope", self.scope, ("layer", "global"))
        if Runtime.of(self.runtime) != Runtime("eager") and self.speedup is None:
            raise ValueError("runtime says how speedup is timed, so it needs speedup as the target.")
        if self.dimensions != WIDTHS and self.granularity != "channel":
            raise ValueError(f"dimensions needs granularity='channel', not {self.granularity!r}.")
        if not isinstance(self.portable, bool):
            raise TypeError(f"portable must be True or False; got {self.portable!r}.")
        if self.portable and self.granularity != "channel":
            raise ValueError(
                f"portable needs granularity='channel'. With {self.granularity!r}, no shape changes anyway."
            )
        if self.recover is not None:
            check_count("recover", self.recover, 0)
        if self.sparsity and not self.cuts_widths and not any(kind.removes_weights for kind in self._kinds):
            raise ValueError("A lower resolution removes no channel, so give keep_macs or speedup instead of sparsity.")
        check_count("min_channels", self.min_channels)
        if self.round_to is not None:
            check_count("round_to", self.round_to)
        if self.granularity != "channel" and (
            criterion_for(self.criterion, False).channels_only or self.round_to is not None
        ):
            option = "round_to" if self.round_to is not None else f"criterion={self.criterion!r}"
            raise ValueError(f"{option} needs granularity='channel', not {self.granularity!r}.")
        for pattern, limit in self.limits.items():
            check_number("max_sparsity", limit, lambda value: 0 <= value <= 1, "a fraction from 0 to 1")
            _check_pattern("max_sparsity", pattern)
        for pattern in self.ignore:
            _check_pattern("ignore", pattern)

    def _check_target(self) -> None:
        given = [target for target in TARGETS if getattr(self, target) is not None]
        if len(given) != 1:
            got = " and ".join(given) or "none"
            raise ValueError(f"Give exactly one target out of {', '.join(TARGETS)}; got {got}.")
        name, value = self.target
        if name == "speedup":
            check_number(name, value, lambda value: value > 1, "a factor above 1, such as 1.5")
        elif name == "sparsity":
            check_number(name, value, lambda value: 0 <= value < 1, "the fraction removed, from 0 to below 1")
        else:
            check_number(name, value, lambda value: 0 < value <= 1, "the fraction kept, above 0 and at most 1")
        if name == "speedup" and self.granularity != "channel":
            raise ValueError("speedup needs granularity='channel': zeros alone make nothing faster.")
        if self.granularity == "2:4" and self.sparsity != 0.5:
            raise ValueError(f"granularity='2:4' always removes half of a layer, so leave out {name}={value}.")

    @property
    def target(self) -> tuple[str, float]:
        return next((name, value) for name in TARGETS if (value := getattr(self, name)) is not None)

    @property
    def cuts_widths(self) -> bool:
        return any(name in WIDTHS for name in self.dimensions)

    @property
    def calibrated_dimensions(self) -> list[str]:
        """Those asked for that can be chosen only by their effect on real data."""
        return [name for name in self.dimensions if name not in WIDTHS]

    @property
    def live_dimensions(self) -> list[str]:
        """Those asked for that change the live model before any shrink."""
        return sorted(kind.option for kind in self._kinds if (kind in PORTABLE if self.portable else kind.is_live))

    @property
    def _kinds(self) -> list[type[Dimension]]:
        return [kind for kind in KINDS if kind.option in self.dimensions]

    @property
    def fraction_kept(self) -> float:
        name, value = self.target
        return {"sparsity": 1 - value, "speedup": 1 / (value or 1)}.get(name, value)

    @property
    def limits(self) -> Mapping[Pattern, float]:
        """`max_sparsity` by pattern."""
        if self.max_sparsity is None:
            return {}
        return self.max_sparsity if isinstance(self.max_sparsity, Mapping) else {"*": self.max_sparsity}

    def unreachable(self, lowest_kept: float, cause: str) -> ValueError:
        name, value = self.target
        kept = math.ceil(lowest_kept * 1e4) / 1e4
        best = f"{1 - kept if name == 'sparsity' else kept:.4f}"
        return ValueError(f"{name}={value} is out of reach: the furthest reachable is {name}={best}. {cause}")

    def progress_after(self, saved: Mapping[str, Any], progress: float) -> float:
        """How far towards this target a run is that got `progress` of the way to the one in the `saved` options."""
        name, value = self.target
        if saved[name] == value or progress == 0:
            return progress
        if saved[name] is None:
            before = next(target for target in TARGETS if saved[target] is not None)
            raise ValueError(f"The saved run had {before} as its target, so it can't go on with {name}.")
        removed = progress * (1 - dataclasses.replace(self, **{name: saved[name]}).fraction_kept)
        if removed > 1 - self.fraction_kept + 1e-9:
            raise ValueError(
                f"The saved run, with {name}={saved[name]}, has already pruned more than {name}={value} allows, "
                "and pruned weights don't come back."
            )
        return min(removed / (1 - self.fraction_kept), 1.0)

    def describe(self) -> dict[str, Any]:
        """The options as plain values that load with `weights_only=True`."""
        return {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}


def _dimensions(given: Any) -> tuple[str, ...]:
    if given is None:
        return WIDTHS
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    if not isinstance(names, list | tuple | set) or not names:
        raise ValueError(f"dimensions must be 'all' or a list out of {', '.join(DIMENSIONS)}; got {given!r}.")
    for name in names:
        _check_choice("Each of dimensions", name, (*DIMENSIONS, "all"))
    return tuple(name for name in DIMENSIONS if name in names or "all" in names)


def _plain(value: Any) -> Any:
    if isinstance(value, Runtime):
        return _plain(vars(value))
    if isinstance(value, bool):
        return value
    if isinstance(value, torch.device | torch.dtype):
        return str(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return getattr(value, "__qualname__", type(value).__qualname__) if callable(value) else value


def check_number(name: str, value: Any, accepts: Callable[[Any], bool], expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number ({expected}); got {value!r}.")
    if not (math.isfinite(value) and accepts(value)):
        hint = (
            f" For {value:g}%, write {float(value) / 100:g}."
            if "fraction" in expected and 1 < float(value) < 100
            else ""
        )
        raise ValueError(f"{name} must be {expected}; got {value}.{hint}")


def check_count(name: str, value: Any, lowest: int = 1) -> None:
    expected = f"a whole number, at least {lowest}"
    check_number(name, value, lambda value: isinstance(value, Integral) and int(value) >= lowest, expected)


def _check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def _check_pattern(name: str, pattern: Any) -> None:
    if not isinstance(pattern, str) and not (isinstance(pattern, type) and issubclass(pattern, nn.Module)):
        raise TypeError(f"{name} takes name globs such as 'layer1.*' and module types; got a {type(pattern).__name__}.")
