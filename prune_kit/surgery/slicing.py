"""From the units that stay to the Plan that removes the others."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from prune_kit.compat.pytorch import Conv, own_parameters
from prune_kit.graph.groups import Graph
from prune_kit.model.naming import named_modules, named_tensors
from prune_kit.surgery.edits import Slice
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
    return Plan(
        tuple(Slice(name, by_tensor[id(tensor)]) for name, tensor in tensors.items() if id(tensor) in by_tensor),
        {
            name: groups[id(own_parameters(module)["weight"])]
            for name, module in named_modules(model).items()
            if isinstance(module, Conv) and id(own_parameters(module).get("weight")) in groups
        },
    )
