"""What "blocks" are with `portable=True`: whole layers, since a config counts those and can't leave out a branch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from torch import nn

from prune_kit.calibration.batches import Batches
from prune_kit.dimensions.blocks import Blocks, Branch, RankedBranches
from prune_kit.dimensions.dimension import Ladder, Level, Specimen
from prune_kit.graph.groups import Protected
from prune_kit.model.naming import is_within, named_tensors
from prune_kit.surgery.edits import Bypass
from prune_kit.surgery.plan import Plan


class WholeLayers(Blocks):
    """A layer may hold norms that its residual stream runs through, so zeros alone don't switch it off."""

    def __init__(self, specimen: Specimen) -> None:
        assert specimen.configs is not None
        stacks, tensors = specimen.configs.stacks(specimen.model, specimen.tape), named_tensors(specimen.model)
        self.branches, faults = [], dict[str, str]()
        for kind, stack in enumerate(stacks):
            faults |= {name: f"portable=True, and {fault}" for name, fault in stack.faults.items()}
            for name, removal in stack.removals.items():
                own = [key for key in tensors if is_within(key, [name])]
                shared = {id(tensor) for key, tensor in tensors.items() if not is_within(key, [name])}
                if any(key in specimen.ignored for key in own):
                    faults[name] = "it matches `ignore`"
                elif any(id(tensors[key]) in shared for key in own):
                    faults[name] = "its weights also serve elsewhere"
                elif all(specimen.limits.get(key, 1) == 1 for key in own):
                    weights = [key for key in own if tensors[key].ndim > 1 and tensors[key].is_floating_point()]
                    self.branches.append(Branch(name, tuple(weights), (removal,), kind))
        self.protected = [Protected(f"{name} (block)", (name,), 0, why) for name, why in faults.items()]
        if not stacks:
            self.refuse("portable=True, and no field of the config counts a list of layers")

    def ladder(self, batches: Batches, cost: Callable[[Level], float], idle: Collection[str]) -> Ladder:
        return RankedBranches(self.branches, batches, cost, idle, self._switched_off)

    def bypass(self, level: Level) -> Plan:
        return Plan(tuple(Bypass(edit.name, edit.outputs) for index in level for edit in self.branches[index].edits))

    @contextmanager
    def _switched_off(self, model: nn.Module, index: int) -> Iterator[None]:
        (plan := self.bypass((index,))).apply(model)
        yield
        for edit in plan.module_edits:
            edit.undo(model, model.get_submodule)
