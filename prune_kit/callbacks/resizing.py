"""Giving the live module and its averages the shapes that an engine's state describes, and taking them back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from prune_kit.callbacks.averages import Average, find_averages
from prune_kit.compat.pytorch import own_children
from prune_kit.model.copying import device_of, plain_copy
from prune_kit.model.naming import named_modules, named_tensors, plain_name
from prune_kit.storage.pretrained.saving import take_over_saving
from prune_kit.surgery.modules import Removed
from prune_kit.surgery.plan import Plan

State = Mapping[str, Any] | None  # the engine's


def live_plan(state: State) -> Plan:
    """The edits that the live model has had."""
    edits = state and (state["cuts"] if state["shrunk"] else state.get("applied"))
    return Plan.from_state(edits) if edits else Plan()


def replay(plan: Plan, averages: Sequence[Average]) -> None:
    for average in averages:
        plan.renamed(average.own_name).apply(average.copy)
        take_over_saving(average.copy)


def recompile_if_hooked(plan: Plan) -> None:
    """Reset torch.compile if the plan adds or removes a hook, which compiled code would not notice."""
    if any(edit.is_hook for edit in plan.module_edits):
        torch.compiler.reset()


class Resizer:
    """Keeps what no checkpoint can bring back: the modules that a cut removes, and buffers that are not saved."""

    def __init__(self, network: str) -> None:
        self._network = network
        self._modules: dict[str, nn.Module] = {}
        self._buffers: dict[str, Tensor] = {}

    def remember(self, module: nn.Module) -> None:
        """Call this before the first edit. It copies nothing."""
        network = named_modules(module)[self._network]
        saved = set(map(plain_name, network.state_dict()))
        self._modules = {name: part for name, part in named_modules(network).items() if name}
        self._buffers = {name: value.detach() for name, value in named_tensors(network).items() if name not in saved}

    def dense_copy(self, module: nn.Module, state: State, moving: Mapping[str, str]) -> nn.Module:
        """The module as it was built. Where it was cut, only the shapes mean anything."""
        copy = plain_copy(module)
        for name, followed in {"": "", **moving}.items():
            self._undo(Average(named_modules(copy)[name], followed, self._network), state, live=False)
        return copy

    def undo(self, trainer: Trainer, moving: Mapping[str, str], state: State) -> None:
        """Give the live module and its averages their full shapes back, for other weights to be loaded."""
        for part in self._parts(trainer, moving):
            self._undo(part, state, live=part.copy is trainer.lightning_module)
        recompile_if_hooked(live_plan(state))

    def redo(self, trainer: Trainer, moving: Mapping[str, str], state: State) -> None:
        """Give the live module and its weight averages the shapes of a checkpoint with this state."""
        tensors = named_tensors(named_modules(trainer.lightning_module)[self._network])
        # A module that has these cuts already, or is another architecture, is left for load_state_dict to judge.
        if state and {name: list(tensor.shape) for name, tensor in tensors.items()} == state["shapes"]:
            self.remember(trainer.lightning_module)
            replay(live_plan(state), self._parts(trainer, moving))
            recompile_if_hooked(live_plan(state))

    def _parts(self, trainer: Trainer, moving: Mapping[str, str]) -> list[Average]:
        module = trainer.lightning_module
        averages = find_averages(trainer, self._network, moving)
        return [Average(module, "", self._network), *averages]

    @contextmanager
    def all_modules_back(self, module: nn.Module) -> Iterator[None]:
        """Optimizers that are built meanwhile list the same parameters as before the cut, so saved states fit them."""
        network = named_modules(module).get(self._network, module)
        with ExitStack() as undo:
            for name, part in named_modules(network).items():
                if isinstance(part, Removed) and name in self._modules:
                    undo.callback(_put, network, name, part)
                    _put(network, name, self._modules[name].to(device_of(network)))
            yield

    def _undo(self, part: Average, state: State, live: bool) -> None:
        plan, model = live_plan(state), part.copy
        if not (state and plan.edits):
            return
        for name in plan.removed:
            if name not in self._modules:
                raise ValueError(f"{name} was removed before this run. Resume with a freshly built module.")
        removed = {part.own_name(name): self._modules[name] for name in plan.removed}

        def original(name: str) -> nn.Module:
            return (removed[name] if live else plain_copy(removed[name])).to(device_of(model))

        def widened(own: str, tensor: Tensor) -> Tensor:
            values = self._buffers.get(names[own], tensor).detach().to(tensor, copy=True)
            for axis, size in enumerate(state["shapes"][names[own]]):
                values = values.index_select(axis, torch.arange(size, device=values.device) % values.shape[axis])
            return values

        names = {part.own_name(name): name for name in plan.tensor_edits}
        plan.renamed(part.own_name).undo(model, widened, original)


def _put(model: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    own_children(named_modules(model)[parent])[child] = module
