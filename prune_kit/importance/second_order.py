"""What the model's output loses without a unit or a weight, once the others have made up for it as far as they can."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.budget import GRAMS
from prune_kit.calibration.gram import has_gram, most_precise
from prune_kit.calibration.layer_calls import LayerCall, LayerWatcher
from prune_kit.calibration.moments import input_grams
from prune_kit.graph.groups import FIXED, Graph, Group
from prune_kit.importance.elimination import eliminate
from prune_kit.importance.reach import output_losses, output_sensitivities
from prune_kit.model.layers import Layer, folded
from prune_kit.model.modes import full_precision
from prune_kit.model.naming import named_tensors

PROBE_SHARE = 0.35
# Calibration data never shows all that a model knows, so each input is given this much of the mean energy besides.
UNSEEN_ENERGY = 0.3
# A unit's is this, times the share of the classes that the data lacks. One far under the QUIET share is taken for dead.
UNSEEN_CLASS_ENERGY, QUIET = 1.5, 0.01


def weight_losses(batches: Batches, layers: Sequence[Layer]) -> list[Tensor]:
    """w² times the energy of its input, as a share of the layer's total. Zeros for a layer that was not seen."""
    with full_precision(batches.device):
        return _weight_losses(batches, layers)


def _weight_losses(batches: Batches, layers: Sequence[Layer]) -> list[Tensor]:
    energy: dict[str, Tensor] = {}

    def record(use: LayerCall) -> None:
        for patches in use.patches():
            energy[use.weight] = energy.get(use.weight, 0) + patches.square().sum(2)

    tap = LayerWatcher(batches.reference, layers)
    for call in batches.some(batches.fitted, batches.budget.samples(GRAMS)):
        tap.run(call, record)
    tensors, losses = folded(named_tensors(batches.reference), layers), []
    for layer in layers:
        weight = tensors[layer.weight]
        loss = torch.zeros_like(weight)
        if layer.weight in energy:
            inputs = energy[layer.weight] + UNSEEN_ENERGY * energy[layer.weight].mean()
            layer.outputs_first(loss).copy_(_ungrouped(_grouped(weight, layer).square() * inputs[:, None], layer))
        losses.append((loss / loss.sum()).nan_to_num(0.0))
    return losses


def _grouped(weight: Tensor, layer: Layer) -> Tensor:
    return layer.outputs_first(weight).flatten(1).unflatten(0, (layer.groups, -1))


def _ungrouped(rows: Tensor, layer: Layer) -> Tensor:
    """As [outputs, inputs, ...]."""
    return rows.reshape(layer.shape[::-1] if layer.flipped else layer.shape)


@dataclass
class Consumer:
    """A layer's inverse covariance of inputs, their means, and its weights, each row scaled by what its error costs."""

    layer: Layer
    inverse: Tensor
    means: Tensor
    weight: Tensor
    scaled: Tensor

    def change_without(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """What is added to the weight and to the outputs when the other columns stand in for these."""
        rows = self.inverse[:, columns]
        change = -torch.linalg.solve_ex(rows[:, :, columns], self.weight[:, :, columns].mT)[0].mT @ rows
        return _ungrouped(change, self.layer).float(), -(change @ self.means).flatten().float()

    def columns(self, graph: Graph, units: np.ndarray) -> Tensor:
        """[units, columns of each]."""
        on_axis, taps = graph.units_on[self.layer.weight, self.layer.input_axis], math.prod(self.layer.shape[2:])
        by_unit = np.argsort(on_axis, kind="stable")
        positions = by_unit[np.isin(on_axis[by_unit], units)].reshape(len(units), -1, 1)
        return torch.from_numpy(positions * taps + np.arange(taps)).flatten(1).to(self.inverse.device)


def _kept_units(group: Group, keep: np.ndarray) -> np.ndarray:
    return np.flatnonzero(keep[group.units]) + group.units.start


def unit_losses(batches: Batches, graph: Graph, keep: np.ndarray) -> np.ndarray:
    """Rising, within a group, in the order in which units are best removed. Zeros for a group that was not seen."""
    with full_precision(batches.device):
        return _unit_losses(batches, graph, keep)


def _unit_losses(batches: Batches, graph: Graph, keep: np.ndarray) -> np.ndarray:
    losses, predicted, changes = np.zeros(len(keep)), {}, defaultdict(list)
    bar = tqdm(None, "Scoring", len(graph.groups), unit="group", leave=False, delay=2, disable=None)
    for index, readers in _read_groups(batches, graph):
        bar.update()
        units = _kept_units(graph.groups[index], keep)
        blocks = [(reader.inverse, reader.scaled, reader.columns(graph, units)) for reader in readers]
        order, local = eliminate(blocks, len(units))
        losses[units[order]] = np.maximum.accumulate(local) * (1 + 1e-6 * np.arange(len(units))) + 1e-30
        count = max(1, int(len(units) * PROBE_SHARE))
        predicted[index] = max(local[:count].sum(), 1e-30)
        for reader in readers:
            columns = reader.columns(graph, np.sort(units[order[:count]])).flatten()
            changes[reader.layer].append((index, *reader.change_without(columns)))
        del readers, reader, blocks  # before the next inverse is made
    bar.close()

    # Errors in some layers fade on their way to the output and others add up, so measure how much for each group.
    measured = output_losses(batches, changes)
    gains = {index: loss / predicted[index] for index, loss in measured.items() if 0 < loss < math.inf}
    for index in predicted if gains else ():
        losses[graph.groups[index].units] *= gains.get(index, median(gains.values()))
    return losses


def _read_groups(batches: Batches, graph: Graph) -> Iterator[tuple[int, list[Consumer]]]:
    """Each group with the layers that read it, as soon as they are ready, so that few are in memory at a time."""
    axes = {(axis.tensor, axis.axis): axis for axis in graph.axes}
    layers = [layer for layer in map(graph.layer, graph.weights) if (layer.weight, layer.input_axis) in graph.units_on]
    read = {layer: list(graph.positions_per_unit(axes[layer.weight, layer.input_axis])) for layer in layers}
    missing, ready = Counter(index for indices in read.values() for index in indices), defaultdict(list)
    for consumer in _consumers(batches, graph, layers):
        for index in read[consumer.layer]:
            ready[index].append(consumer)
            if len(ready[index]) == missing[index]:
                yield index, ready.pop(index)
        del consumer
    yield from ready.items()  # some of their readers have no Gram matrix


def _plain_channels(graph: Graph) -> np.ndarray:
    """By unit, with FIXED last. Not heads, nor channels with a norm: those are quiet because they matter little."""
    plain = np.append(np.repeat([group.dimension == "channels" for group in graph.groups], graph.sizes), True)
    for axis in graph.axes:
        if axis.tensor in graph.norm_scales:
            plain[axis.units[axis.units != FIXED]] = False
    return plain


def _consumers(batches: Batches, graph: Graph, layers: Sequence[Layer]) -> Iterator[Consumer]:
    tensors, precise = folded(named_tensors(batches.reference), layers), most_precise(batches.device)
    sensitivities = output_sensitivities(batches, list(filter(has_gram, layers)))
    plain = _plain_channels(graph)
    for layer, gram in input_grams(batches, layers):
        inputs, damping = gram.damped(layer.name)
        damping, means = damping[:, :-1], inputs[:, :-1, -1:].to(precise) / gram.rows
        inputs = inputs[:, :-1, :-1].to(precise, copy=True)
        inputs.baddbmm_(means, means.mT, alpha=-gram.rows)  # a bias or a norm takes up the means
        weight = _grouped(tensors[layer.weight], layer).to(precise)
        if layer.weight in sensitivities:
            scale = sensitivities[layer.weight][:, :, None] / gram.rows
        else:  # with no gradient to go by, each layer's outputs count the same in all
            scale = 1 / ((weight @ inputs) * weight).sum().clamp_min(1e-30)
        if plain[graph.units_on[layer.weight, layer.input_axis]].all():
            # A unit that is quiet here may be the one that knows a missing class. Scaling keeps a copy free to remove.
            energy = inputs.diagonal(dim1=1, dim2=2).clamp_min(1e-30)
            scale = (
                scale * (1 + UNSEEN_CLASS_ENERGY * batches.unseen_classes / (energy / energy.mean() + QUIET))[:, None]
            )
        inputs.diagonal(dim1=1, dim2=2).add_(damping)
        inputs = torch.linalg.cholesky(inputs)  # one name for all three, so that only two are held at a time
        inputs = torch.cholesky_inverse(inputs)
        yield Consumer(layer, inputs, means, weight, weight * scale.sqrt())
        del inputs
