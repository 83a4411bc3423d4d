"""From the units that stay to the Plan that removes the others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prune_kit.compat.pytorch import Conv
from prune_kit.compat.timm import get_number
from prune_kit.graph.groups import Graph
from prune_kit.model.layers import stored_weight
from prune_kit.model.naming import named_modules, named_tensors
from prune_kit.surgery.edits import SetAttribute, Slice
from prune_kit.surgery.modules import Removed
from prune_kit.surgery.plan import Plan


def slicing(graph: Graph, keep: np.ndarray, model: nn.Module) -> Plan:
    """The plan that leaves `keep`'s units, under every name that a tensor has in `model`, which may lack some."""
    keep = np.append(keep, True)  # FIXED is -1
    tensors = named_tensors(model)
    by_tensor: dict[int, dict[int, Tensor]] = {}
    for axis in graph.axes:
        if axis.tensor in tensors and not (stays := keep[axis.units]).all():
            by_tensor.setdefault(id(tensors[axis.tensor]), {})[axis.axis] = torch.from_numpy(stays.nonzero()[0])
    groups = {
        id(tensors[name]): use.groups * len(by_tensor[id(tensors[name])][0]) // graph.shapes[name][0]
        for name, use in graph.weights.items()
        if use.drops_whole_groups and id(tensors.get(name)) in by_tensor
    }
    modules = named_modules(model)
    slices = [Slice(name, by_tensor[id(tensor)]) for name, tensor in tensors.items() if id(tensor) in by_tensor]
    return Plan(
        (*slices, *_attribute_edits(graph, keep, modules)),
        {
            name: groups[id(stored_weight(module))]
            for name, module in modules.items()
            if isinstance(module, Conv) and id(stored_weight(module)) in groups
        },
    )


def _attribute_edits(graph: Graph, keep: np.ndarray, modules: Mapping[str, nn.Module]) -> list[SetAttribute]:
    values: dict[tuple[str, str], Any] = {}
    for attribute in graph.attributes:
        (name, key, place, dense), value = attribute.source, attribute.value(keep)
        if value == dense or name not in modules or isinstance(modules[name], Removed):
            continue
        if place is None:
            values[name, key] = value
        else:
            items = values.get((name, key), get_number(modules[name], key))
            values[name, key] = type(items)([*items[:place], value, *items[place + 1 :]])
    return [SetAttribute(name, key, value) for (name, key), value in values.items()]
