"""How far a file's outputs lie from a model's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.exporting.outputs import Outputs
from prune_kit.model.copying import device_of
from prune_kit.model.example import Example
from prune_kit.model.modes import full_precision
from prune_kit.model.padding import Padding
from prune_kit.model.samples import samples_in
from prune_kit.tasks.answer import Answer
from prune_kit.tasks.drift import Drift, Meter
from prune_kit.tasks.inference import TaskOption
from prune_kit.tasks.objective import Objective, padded_attention

Run = Callable[[Example], Sequence[Tensor]]  # runs a file
LEAST_METRIC = 0.98  # for a float file, in which rounding may tip a tie


def objective_for(network: nn.Module, calls: Sequence[Example], outputs: Outputs, task: TaskOption) -> Objective:
    """The tasks of the outputs that the file gives."""

    def kept(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return outputs.kept(model(*args, **kwargs))

    return Objective(network, [replace(call, call=kept) for call in calls], task)


def drift_of(
    run: Run, network: nn.Module, calls: Sequence[Example], outputs: Outputs, objective: Objective, *, held_out: bool
) -> Drift | None:
    """How far the file's outputs lie from the expected ones, or None if no output can be compared."""
    meter, device = Meter(objective), device_of(network)
    with full_precision(device), padded_attention():
        for call in calls:
            both = outputs.restored([one.to(device) for one in run(call)]), outputs.kept(call.run(network))
            ours, wanted = (objective.read(Answer(output, call, Padding(call, network))) for output in both)
            meter.add(ours, wanted, samples_in(call))
    return meter.drift(held_out=held_out)


def check(run: Run, network: nn.Module, calls: Sequence[Example], outputs: Outputs, task: TaskOption) -> float:
    """The file's largest error, relative to the largest output. Raises ValueError if it is another model.

    Where the numbers differ, the task decides. To it, padded positions and the order of boxes mean nothing.
    """
    errors = dict.fromkeys(outputs.names, 0.0)
    with full_precision(device_of(network)), padded_attention():
        for call in calls:
            expected = outputs.tensors(call.run(network))
            if any(output.isnan().any() for output in expected):
                raise ValueError("The model's own output on the example holds NaN, so no file can be checked on it.")
            for name, found, wanted in zip(errors, run(call), expected, strict=True):
                errors[name] = max(errors[name], _error(found, wanted))
    tolerance = _tolerance(next(network.parameters(), torch.empty(0)))
    if not (differing := [name for name, error in errors.items() if error > tolerance]):
        return max(errors.values())
    name, objective = max(differing, key=errors.__getitem__), objective_for(network, calls, outputs, task)
    how = "has another shape or holds NaN" if errors[name] == torch.inf else f"differs by {errors[name]:.2g} (relative)"
    # Rows that are picked by their scores change places with the least rounding, so only their metric can be compared.
    picked = {name for one in objective.tasks if one.scores_own_picks and objective.picks_rows for name in one.claims}
    judged = {name for one in objective.tasks for name in one.claims if name in picked or errors[name] < torch.inf}
    if set(differing) <= judged and (drift := drift_of(run, network, calls, outputs, objective, held_out=False)):
        is_close = set(differing) <= picked or drift.relative_error <= tolerance
        if is_close and drift.worst.value >= LEAST_METRIC:
            return max([drift.relative_error, *(error for error in errors.values() if error <= tolerance)])
        how += f", and {drift.worst.text}"
    raise ValueError(f"The exported model's output {name!r} {how}, so it was not written.")


def _tolerance(weight: Tensor) -> float:
    if weight.element_size() == 2:
        return 5e-2
    return 1e-2 if weight.is_cuda else 1e-4  # a GPU's algorithms round otherwise than the CPU's


def _error(found: Tensor, wanted: Tensor) -> float:
    if found.shape != wanted.shape:
        return torch.inf
    if not wanted.numel():
        return 0.0
    found, wanted = found.cpu().double(), wanted.cpu().double()
    differences = torch.where(found == wanted, 0, found - wanted).abs()  # masked scores are infinite in both
    error = differences.max() / wanted.nan_to_num(0, 0, 0).abs().max().clamp_min(1e-12)
    return error.nan_to_num(torch.inf, torch.inf).item()
