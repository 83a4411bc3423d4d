"""A short training of the pruned model to give the dense model's outputs. It needs no labels."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm.auto import tqdm

from prune_kit.graph.tape import Tape, Value
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.modes import sandbox
from prune_kit.model.naming import is_within, named_tensors
from prune_kit.model.nested import tensors_in
from prune_kit.ops.masking import MaskApplier
from prune_kit.recovery.augmentation import augmented
from prune_kit.recovery.batches import Batches
from prune_kit.recovery.drift import Judge, comparable, distance, squared_error
from prune_kit.recovery.reading import mapped

RATE, WARM_UP, CHECKS = 0.002, 0.05, 5
FEATURE_WEIGHT = 1.0
CPU_BATCH = 32
# The default length: the most steps, and the most work in MACs. The CPU's take about a minute on 2 cores.
CPU_STEPS, CPU_WORK = 200, 2e12
GPU_STEPS, GPU_WORK = 1000, 8e15
MOST_PASSES, FEWEST_STEPS = 200, 10
MACS_PER_BYTE, MACS_PER_OP = 10, 1e6  # what else takes a CPU's time


def batch_size(batches: Batches) -> int:
    return min(batches.batch_size, CPU_BATCH) if batches.device.type == "cpu" and batches.pool else batches.batch_size


def default_steps(batches: Batches) -> int:
    """From the model's cost and never from a clock, so that the result does not depend on the machine's load."""
    size = min(batch_size(batches), batches.samples)
    most, work, forward = GPU_STEPS, GPU_WORK, size * batches.sample_macs
    if batches.device.type != "cuda":
        most, work = CPU_STEPS, CPU_WORK
        forward += size * batches.sample_bytes * MACS_PER_BYTE + len(batches.tape.steps) * MACS_PER_OP
    # A step is the teacher's forward, the student's, and a backward of twice that.
    steps = int(min(most, work / max(4 * forward, 1), MOST_PASSES * batches.samples / size))
    return steps if steps >= FEWEST_STEPS else 0


def distil(
    batches: Batches,
    student: nn.Module,
    masks: Sequence[tuple[str, Tensor]],
    frozen: Collection[str],
    steps: int,
    judge: Judge,
) -> None:
    """Train `student` in place, in eval mode, and leave it in the state that was best on the held-out batches."""
    best = judge(student) if steps and batches.held_out else None
    if best is None or best.loss == 0:
        return
    tensors = named_tensors(student)
    left_alone = {id(tensor) for name, tensor in tensors.items() if name in frozen or is_within(name, batches.outside)}
    weights = [weight for weight in student.parameters() if weight.is_floating_point() and id(weight) not in left_alone]
    kept, lowest = [weight.clone() for weight in weights], best.loss
    try:
        for _ in _training(batches, student, weights, [(tensors[n], mask) for n, mask in masks if n in tensors], steps):
            if (drift := judge(student)) and drift.loss < lowest:
                kept, lowest = [weight.detach().clone() for weight in weights], drift.loss
    except RuntimeError as error:  # a forward that was written for inference alone, or no room for a backward
        warnings.warn(f"The recovery stopped early; recover=0 leaves it out. {first_line(error)}", stacklevel=1)
    for weight, values in zip(weights, kept):
        weight.requires_grad_(False).copy_(values)
        weight.grad = None


def _training(
    batches: Batches, student: nn.Module, weights: list[nn.Parameter], masks: list[tuple[Tensor, Tensor]], steps: int
) -> Iterator[None]:
    """Yields whenever the student is due to be judged."""
    device, generator = batches.device, torch.Generator().manual_seed(0)
    optimizer, zero = _optimizer(weights), MaskApplier(*zip(*masks)) if masks else lambda: None
    warm = max(1.0, WARM_UP * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / warm, 1 - step / steps))
    mixed = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    features = feature_module(batches.tape)
    for weight in weights:
        weight.requires_grad_(True)
    for step in tqdm(range(steps), desc="Recovering", unit="step", leave=False, delay=2, disable=None):
        call = batches.draw(batch_size(batches), generator)
        call = mapped(call, lambda tensor: augmented(tensor.to(device), generator))
        # Inside another autocast block, the cache would hold on to the first step's weights.
        with sandbox(device), torch.autocast(device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            wanted = _outputs(batches.reference, call, features)
            with torch.enable_grad():
                loss = _loss(batches, _outputs(student, call, features), wanted)
        if not loss.requires_grad:
            return
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        zero()
        if (step + 1) * CHECKS // steps > step * CHECKS // steps:
            yield


def _optimizer(weights: list[nn.Parameter]) -> Optimizer:
    """Each tensor's rate follows its size. Rounding that to a power of 2 leaves few groups, so few launches."""
    sizes = torch.stack([weight.square().mean().sqrt() for weight in weights]).clamp_min(1e-3)
    groups = defaultdict(list)
    for weight, power in zip(weights, sizes.log2().round().tolist()):
        groups[power].append(weight)
    settings = [{"params": members, "lr": RATE * 2**power} for power, members in groups.items()]
    return torch.optim.Adam(settings, betas=(0.9, 0.99), fused=weights[0].is_cuda or None)


def feature_module(tape: Tape) -> str | None:
    """The last module whose result still has positions, where the model's own output has pooled them away."""

    def has_positions(value: Value | None) -> bool:
        return value is not None and sum(size > 1 for size in value.shape[1:]) > 1

    if any(map(has_positions, tape.outputs[:1])):
        return None
    runs = Counter(call.name for call in tape.calls)
    found = [call for call in tape.calls if has_positions(call.result) and runs[call.name] == 1 and call.name]
    return max(found, key=lambda call: call.stop).name if found else None


def _outputs(model: nn.Module, call: Example, features: str | None) -> tuple[Any, list[Tensor]]:
    seen: list[Tensor] = []
    args, kwargs = call.inputs_for(model)
    with ExitStack() as hooks:
        if features is not None:
            module = model.get_submodule(features)
            hooks.enter_context(module.register_forward_hook(lambda *io: seen.append(next(tensors_in(io[2])).clone())))
        return call.call(model, *args, **kwargs), seen


def _loss(batches: Batches, ours: tuple[Any, list[Tensor]], wanted: tuple[Any, list[Tensor]]) -> Tensor:
    terms = [distance(*pair) for pair in comparable(batches, ours[0], wanted[0])]
    terms += [FEATURE_WEIGHT * squared_error(*pair) for pair in comparable(batches, ours[1], wanted[1])]
    return torch.stack(terms).sum()
