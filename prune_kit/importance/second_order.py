"""What the model's output loses without a unit or a weight, once the others have made up for it as far as they can."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from prune_kit.graph.groups import Graph, Group
from prune_kit.model.layers import Layer
from prune_kit.model.naming import named_tensors
from prune_kit.model.nested import tensors_in
from prune_kit.recovery.batches import Batches
from prune_kit.recovery.gram import Gram, has_gram
from prune_kit.recovery.layer_calls import LayerCall, LayerWatcher

PROBE_SAMPLES = 256
PROBE_SHARE = 0.5
ROUND_SHARE = 1 / 12  # of the units left, removed between two updates of the inverse


def weight_losses(batches: Batches, layers: Sequence[Layer]) -> list[Tensor]:
    """w² times the energy of its input, as a share of the layer's total. Zeros for a layer that was not seen."""
    energy: dict[str, Tensor] = {}

    def record(use: LayerCall) -> None:
        for patches in use.patches():
            energy[use.weight] = energy.get(use.weight, 0) + patches.square().sum(2)

    tap = LayerWatcher(batches.reference, [layer.weight for layer in layers])
    for call in batches.calls():
        tap.run(call, record)
    tensors, losses = named_tensors(batches.reference), []
    for layer in layers:
        weight = tensors[layer.weight]
        loss = torch.zeros_like(weight)
        if layer.weight in energy:
            loss = (_grouped(weight, layer).square() * energy[layer.weight][:, None]).reshape(weight.shape)
        losses.append((loss / loss.sum()).nan_to_num(0.0))
    return losses


def _grouped(weight: Tensor, layer: Layer) -> Tensor:
    return weight.reshape(layer.groups, len(weight) // layer.groups, -1)


@dataclass
class Consumer:
    """A layer's inverse Gram matrix, and its weights scaled so that the variances of its outputs add up to 1."""

    layer: Layer
    inverse: Tensor
    scaled: Tensor

    def columns(self, graph: Graph, units: np.ndarray) -> Tensor:
        """[units, columns of each]."""
        on_axis, taps = graph.units_on[self.layer.weight, 1], math.prod(self.layer.shape[2:])
        by_unit = np.argsort(on_axis, kind="stable")
        positions = by_unit[np.isin(on_axis[by_unit], units)].reshape(len(units), -1, 1)
        return torch.from_numpy(positions * taps + np.arange(taps)).flatten(1).to(self.inverse.device)


def unit_losses(batches: Batches, graph: Graph, keep: np.ndarray) -> np.ndarray:
    """Rising, within a group, in the order in which units are best removed. Zeros for a group that was not seen."""
    readers = defaultdict(list)
    for consumer in _consumers(batches, graph):
        axis = next(axis for axis in graph.axes if (axis.tensor, axis.axis) == (consumer.layer.weight, 1))
        for index in graph.positions_per_unit(axis):
            readers[index].append(consumer)
    probes = list(batches.calls(PROBE_SAMPLES))
    outputs = [list(tensors_in(call.run(batches.reference))) for call in probes]

    losses, gains = np.zeros(len(keep)), {}
    for index in tqdm(readers, desc="Scoring", unit="group", leave=False, delay=2, disable=None):
        units = _kept_units(graph.groups[index], keep)
        order, local = _eliminate([(reader, reader.columns(graph, units)) for reader in readers[index]], len(units))
        losses[units[order]] = np.maximum.accumulate(local) * (1 + 1e-6 * np.arange(len(units))) + 1e-30

        # Errors in some layers fade on their way to the output and others grow, so measure how much for each group.
        count = max(1, int(len(units) * PROBE_SHARE))
        originals = _remove(batches, graph, readers[index], np.sort(units[order[:count]]))
        changed = [list(tensors_in(call.run(batches.reference))) for call in probes]
        for weight, values in originals:
            weight.copy_(values)
        gains[index] = _distance(changed, outputs) / max(local[:count].sum(), 1e-30)
    if all(0 < gain < math.inf for gain in gains.values()):  # not so where outputs change shape, as detections do
        for index, gain in gains.items():
            losses[graph.groups[index].units] *= gain
    return losses


def _kept_units(group: Group, keep: np.ndarray) -> np.ndarray:
    return np.flatnonzero(keep[group.units]) + group.units.start


def _consumers(batches: Batches, graph: Graph) -> list[Consumer]:
    layers = {
        name: layer
        for name, use in graph.weights.items()
        if (name, 1) in graph.units_on
        and has_gram(layer := Layer(name, graph.shapes[name], use.groups, use.transposed))
    }
    grams: dict[str, Gram] = defaultdict(Gram)
    sums: dict[str, Tensor] = {}

    def record(use: LayerCall) -> None:
        for patches in use.patches():
            grams[use.weight].add(patches)
            sums[use.weight] = sums.get(use.weight, 0) + patches.sum(2)

    tap = LayerWatcher(batches.reference, layers)
    for call in batches.calls():
        tap.run(call, record)
    tensors, consumers = named_tensors(batches.reference), []
    precise = torch.float32 if batches.device.type == "mps" else torch.float64
    for name in list(grams):
        gram, layer = grams.pop(name), layers[name]
        damping, inputs = gram.damping(layer.name), gram.inputs.to(precise)
        weight = _grouped(tensors[name], layer).to(precise)
        energy = ((weight @ inputs) * weight).sum()
        spread = energy - (weight @ sums[name].to(precise)[:, :, None]).square().sum() / gram.rows
        inputs.diagonal(dim1=1, dim2=2).add_(damping)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(inputs))
        consumers.append(Consumer(layer, inverse, weight / spread.clamp_min(1e-6 * energy + 1e-30).sqrt()))
    return consumers


def _eliminate(readers: list[tuple[Consumer, Tensor]], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Optimal Brain Surgeon on whole units: the order of removal, and the squared error that each removal adds."""
    # For each reader: the inverse as [groups, units, width, units, width], the weights as [groups, rows, units, width].
    blocks = []
    for reader, columns in readers:
        inverse = reader.inverse[:, columns.flatten()][:, :, columns.flatten()]
        blocks.append((inverse.reshape(-1, *columns.shape, *columns.shape), reader.scaled[:, :, columns]))
    left = torch.arange(count, device=readers[0][1].device)
    order, losses = [], []
    while len(left):
        estimates = torch.stack([_alone(*block) for block in blocks]).sum(0)
        lowest, chosen = (part[: max(1, int(len(left) * ROUND_SHARE))] for part in torch.sort(estimates, stable=True))
        # Two copies of a channel are each free to remove, but not both. Put off whatever turns out dearer together.
        together = sum(_factor(*block, chosen)[2] for block in blocks)
        fair = together <= 2 * lowest[-1]
        fair[0] = True
        chosen = chosen[fair]
        rest = torch.ones_like(left, dtype=torch.bool).index_fill_(0, chosen, False).nonzero()[:, 0]
        blocks, added = map(list, zip(*(_without(*block, chosen, rest) for block in blocks)))
        order.append(left[chosen])
        losses.append(torch.stack(added).sum(0))
        left = left[rest]
    return torch.cat(order).cpu().numpy(), torch.cat(losses).cpu().double().numpy()


def _alone(inverse: Tensor, weight: Tensor) -> Tensor:
    own, columns = inverse.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2), weight.permute(0, 2, 3, 1)
    return torch.linalg.solve_ex(own, columns @ columns.mT)[0].diagonal(dim1=2, dim2=3).sum((0, 2))


def _factor(inverse: Tensor, weight: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The Cholesky factor of the chosen block, the weights whitened by it, and each unit's loss in turn."""
    # A block of a damped inverse always has one, and checking would wait for the GPU.
    factor = torch.linalg.cholesky_ex(inverse[:, chosen][:, :, :, chosen].flatten(3).flatten(1, 2))[0]
    whitened = torch.linalg.solve_triangular(factor, weight[:, :, chosen].flatten(2).mT, upper=False)
    return factor, whitened, whitened.square().sum((0, 2)).view(len(chosen), -1).sum(1)


def _without(inverse: Tensor, weight: Tensor, chosen: Tensor, rest: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    factor, whitened, losses = _factor(inverse, weight, chosen)
    across = inverse[:, chosen][:, :, :, rest].flatten(3).flatten(1, 2)
    across = torch.linalg.solve_triangular(factor, across, upper=False)
    inverse, weight = inverse[:, rest][:, :, :, rest], weight[:, :, rest]
    return (
        inverse - (across.mT @ across).view(inverse.shape),
        weight - (whitened.mT @ across).view(weight.shape),
    ), losses


def _remove(batches: Batches, graph: Graph, readers: list[Consumer], units: np.ndarray) -> list[tuple[Tensor, Tensor]]:
    """Make the reference's readers do without `units`. Returns their weights with the values to put back."""
    tensors, originals = named_tensors(batches.reference), []
    for reader in readers:
        tensor, columns = tensors[reader.layer.weight], reader.columns(graph, units).flatten()
        weight, rows = _grouped(tensor, reader.layer).to(reader.inverse.dtype), reader.inverse[:, columns]
        change = torch.linalg.solve(rows[:, :, columns], weight[:, :, columns].mT).mT @ rows
        originals.append((tensor, tensor.clone()))
        tensor.copy_((weight - change).reshape(tensor.shape))
    return originals


def _distance(changed: list[list[Tensor]], original: list[list[Tensor]]) -> float:
    pairs = [pair for ours, theirs in zip(changed, original) for pair in zip(ours, theirs)]
    if any(ours.shape != theirs.shape for ours, theirs in pairs):
        return math.inf
    return sum(float((ours - theirs).float().square().sum()) for ours, theirs in pairs if ours.is_floating_point())
