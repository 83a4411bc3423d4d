"""Shows the shared options to editors and to `help()`, for the entry points that take them as `**options`."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from torch import Tensor

from prune_kit.model.naming import Pattern
from prune_kit.options.shared import Options
from prune_kit.runtimes.runtime import RuntimeOption
from prune_kit.tasks.inference import TaskOption

EntryPoint = TypeVar("EntryPoint", bound=Callable[..., Any])
_ARGUMENT = re.compile(r"(?m)^    (\*{0,2}\w+): .*(?:\n        .*)*")  # one entry under "Args:"


class CutOptions(TypedDict, total=False):
    """The options that say how to cut. An editor can't run code, so it needs their names written out."""

    granularity: str
    criterion: str | Callable[[Tensor], Tensor] | None
    scope: str | None
    ignore: Pattern | Sequence[Pattern] | None
    round_to: int | None
    min_channels: int
    max_sparsity: float | Mapping[Any, float] | None
    runtime: RuntimeOption
    dimensions: str | Sequence[str] | None
    recover: int | None
    task: TaskOption
    effort: str
    portable: bool


class TargetAndCutOptions(CutOptions, total=False):
    keep_macs: float | None
    keep_params: float | None
    speedup: float | None
    sparsity: float | None


def shows_options(accepted: Any, **defaults: Any) -> Callable[[EntryPoint], EntryPoint]:
    """Replace `**options` in a signature and a docstring by the `accepted` keys, as `Options` describes them.

    `defaults` are those in which the entry point differs from `Options`. Its own docstring describes these.
    """
    fields = [field for field in dataclasses.fields(Options) if field.name in accepted.__annotations__]
    entries = {match[1]: match[0] for match in _ARGUMENT.finditer(inspect.getdoc(Options) or "")}
    described = "\n".join(
        entry for field in fields if field.name not in defaults and (entry := entries.get(field.name))
    )
    keywords = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults.get(field.name, field.default),
            annotation=accepted.__annotations__[field.name].__forward_arg__,
        )
        for field in fields
    ]

    def show(entry_point: EntryPoint) -> EntryPoint:
        function: Any = vars(entry_point).get("__init__", entry_point)
        signature = inspect.signature(function)
        own = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
        function.__signature__ = signature.replace(parameters=[*own, *keywords])
        text = inspect.getdoc(entry_point) or ""
        entry_point.__doc__ = _ARGUMENT.sub(lambda match: described if match[1] == "**options" else match[0], text)
        return entry_point

    return show
