"""Kernel, weight and 2:4 granularity: zeros in tensors that keep their shapes. An *entry* has one mask bit."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prune_kit.compat.pytorch import divide_each_
from prune_kit.graph.reasons import COMPUTED, remedy_for
from prune_kit.graph.tracer import Tracer, trace
from prune_kit.importance.criteria import Criterion
from prune_kit.importance.inputs import ScoringInputs
from prune_kit.importance.weights import ABOVE_ZERO, WeightScorer
from prune_kit.model.layers import Layer, find_layers
from prune_kit.model.naming import is_within, named_tensors
from prune_kit.options import Options
from prune_kit.planning.analysis import Analysis
from prune_kit.planning.costs import parameter_counts
from prune_kit.planning.strategy import Strategy
from prune_kit.planning.thresholds import lower_two_of_four, lowest

UNCONVERTIBLE = "the 2:4 kernels of torch.sparse need both sides of a matrix to be multiples of 16"


class WeightPruning(Strategy):
    def __init__(self, analysis: Analysis, options: Options, limits: Mapping[str, float]) -> None:
        model, example, ignored = analysis.model, analysis.example, analysis.ignored
        self._options = options
        self.scores_pairs = options.granularity == "kernel"
        self._dense_macs, (layers, computed) = 0, find_layers(model, example.outside)
        macs: dict[str, int] = {}
        if example.args or example.kwargs:
            tracer = trace(model, example)
            self._dense_macs, macs = tracer.macs, _add_traced_layers(layers, model, tracer)
        self._choose_layers(layers, computed, ignored, limits)
        self.masked = [layer.weight for layer in self.layers]
        self._shapes = [
            (*layer.shape[:2], *[1] * (len(layer.shape) - 2)) if self.scores_pairs else layer.shape
            for layer in self.layers
        ]
        self._lengths = [math.prod(shape) for shape in self._shapes]
        self._scorer = WeightScorer(self.layers, self._lengths, self.scores_pairs)
        lengths = np.array(self._lengths)
        self._entry_weights = np.array([math.prod(layer.shape) for layer in self.layers]) // lengths
        self._removed = np.zeros_like(lengths)
        # Weight norm divides by the norm of each slice along an axis, so each of those keeps its best entry.
        self._normed = {
            index: layer.magnitude.axis
            for index, layer in enumerate(self.layers)
            if layer.magnitude and layer.magnitude.axis >= 0
        }
        fewest = np.full_like(lengths, options.min_channels)
        for index, axis in self._normed.items():
            fewest[index] = max(fewest[index], self._shapes[index][axis])
        limit = np.array([limits.get(layer.weight, 1.0) for layer in self.layers])
        self._most = np.minimum(np.floor(lengths * limit + 1e-9).astype(np.int64), lengths - fewest).clip(0)
        if options.granularity == "2:4":
            self._most = lengths // 2

        self._dense_params = sum(parameter_counts(model, example.outside).values())
        self._entry_macs = np.array([macs.get(name, 0) for name in self.masked]) / lengths
        self._worth = self._entry_macs if options.keep_macs else self._entry_weights
        self._goal = self._check_reach()
        self._keep = torch.ones(sum(self._lengths), dtype=torch.bool)
        self._views = self._split(self._keep)

    def _choose_layers(
        self, layers: list[Layer], computed: list[str], ignored: set[str], limits: Mapping[str, float]
    ) -> None:
        reasons = dict.fromkeys(computed, COMPUTED)
        self._widths = {layer.name: layer.shape[layer.flipped] for layer in layers}
        if self.scores_pairs:
            layers = [layer for layer in layers if len(layer.shape) > 2]
        for layer in layers:
            if layer.weight in ignored:
                reasons[layer.name] = "it matches `ignore`"
            elif self._options.granularity == "2:4" and (why := _unfit_for_2_4(layer, limits.get(layer.weight, 1))):
                reasons[layer.name] = why
        self._reasons = reasons
        self.layers = [layer for layer in layers if layer.name not in reasons]
        if not self.layers:
            kinds = "convolution" if self.scores_pairs else "convolution or linear layer"
            listed = "".join(f"\n  {name}: {reason}" for name, reason in list(reasons.items())[:8])
            raise ValueError(f"The model has no {kinds} to prune at granularity={self._options.granularity!r}.{listed}")

    def _check_reach(self) -> float:
        """The worth of the entries that must go in the end."""
        options = self._options
        total: float = self._dense_macs if options.keep_macs else self._dense_params
        if options.sparsity is not None:
            total = float(self._worth @ self._lengths)
        goal, most = total * (1 - options.fraction_kept), float(self._worth @ self._most)
        if goal > most + 0.5:
            cause = f"That is with min_channels={options.min_channels} and max_sparsity={options.max_sparsity}."
            raise options.unreachable(1 - most / total, cause)
        return float(goal)

    def _split(self, flat: Tensor) -> list[Tensor]:
        return [part.view(shape) for part, shape in zip(flat.split(self._lengths), self._shapes)]

    def reduce(self, values: Sequence[Tensor]) -> Tensor:
        return self._scorer.reduce(values)

    def _scores(self, criterion: Criterion, inputs: ScoringInputs, across_layers: bool) -> Tensor:
        """A new float32 tensor: above zero for the entries still kept, zero for the others."""
        inputs = self._as_computed(criterion, inputs)
        scores = criterion.of_weights(self._scorer, inputs, self._scorer.l1(inputs))
        if across_layers and criterion.grows_with_size and len(set(self._entry_weights)) > 1:
            # By the mean, or a 1×1 kernel would always go before a 3×3.
            divide_each_(scores.split(self._lengths), self._entry_weights.tolist())
        scores.clamp_min_(ABOVE_ZERO).mul_(self._keep)
        parts = self._split(scores) if self._normed else []
        for index, axis in self._normed.items():
            slices = parts[index].movedim(axis, 0)
            best = torch.unravel_index(slices.flatten(1).argmax(1), slices.shape[1:])
            slices[(torch.arange(len(slices), device=scores.device), *best)] = math.inf
        return scores

    def select(self, progress: float, criterion: Criterion, inputs: ScoringInputs) -> None:
        options = self._options
        self.masks(inputs.weights[0].device)
        default = "global" if options.granularity == "weight" or criterion.ranks_all_layers else "layer"
        across_layers = (options.scope or default) == "global" and options.granularity != "2:4"
        scores = self._scores(criterion, inputs, across_layers)
        # Sparsity is rounded, as in torch.nn.utils.prune. A budget is met from below.
        to_whole = round if options.sparsity is not None else math.ceil
        if across_layers:
            keep, self._removed = self._without_lowest(scores, to_whole(progress * self._goal))
        elif options.granularity == "2:4":
            drops = [self._two_of_four(*pair, progress) for pair in zip(self.layers, self._split(scores))]
            keep, self._removed = self._without(torch.cat(drops))
        else:
            counts = [to_whole(count) for count in self._equal_fractions(progress * self._goal)]
            keep, self._removed = self._without(torch.cat(list(map(lowest, scores.split(self._lengths), counts))))
        self._keep.copy_(keep)

    def _equal_fractions(self, amount: float) -> list[float]:
        """The same fraction of every layer, with the others making up for those that meet their limit."""
        lengths, full = np.array(self._lengths), np.zeros(len(self._lengths), dtype=bool)
        while True:
            left = amount - self._worth[full] @ self._most[full]
            fraction = round(left / max(self._worth[~full] @ lengths[~full], 1e-30), 14)
            if not (over := ~full & (fraction * lengths > self._most)).any():
                return np.where(full, self._most, fraction * lengths).tolist()
            full |= over

    def _without(self, drop: Tensor) -> tuple[Tensor, np.ndarray]:
        """What would stay, in the memory of `drop`, and how many entries each layer would have lost."""
        keep = drop.logical_not_().logical_and_(self._keep)
        return keep, self._count_removed(keep)

    def _without_lowest(self, scores: Tensor, amount: int) -> tuple[Tensor, np.ndarray]:
        parts = scores.split(self._lengths)
        while True:
            keep, removed = self._without(lowest(scores, amount, self._lengths, self._worth.tolist()))
            over = np.flatnonzero(removed > np.maximum(self._most, self._removed))
            if not len(over):
                return keep, removed
            for index in over:  # put what a layer must keep out of reach, and choose again
                allowed = max(self._most[index], self._removed[index])
                parts[index].masked_fill_(~lowest(parts[index], int(allowed)), math.inf)
            amount = min(amount, math.floor(self._worth @ np.maximum(self._most, self._removed)))

    @staticmethod
    def _two_of_four(layer: Layer, scores: Tensor, progress: float) -> Tensor:
        doomed = layer.outputs_first(lower_two_of_four(layer.outputs_first(scores))).flatten()
        if progress >= 1:
            return doomed
        return lowest(scores.flatten().masked_fill(~doomed, math.inf), round(progress * len(doomed) / 2))

    def _count_removed(self, keep: Tensor) -> np.ndarray:
        return self._lengths - torch.stack([part.count_nonzero() for part in keep.split(self._lengths)]).cpu().numpy()

    def masks(self, device: torch.device) -> list[Tensor]:
        if self._keep.device != device:
            self._keep = self._keep.to(device)
            self._views = self._split(self._keep)
        return self._views

    def totals(self) -> dict[str, Any]:
        removed = {"dense": 0 * self._most, "kept": self._removed, "minimum": self._most}
        return {
            "sparsity": float(self._entry_weights @ self._removed / (self._entry_weights @ self._lengths)),
            "macs": {key: round(self._dense_macs - self._entry_macs @ gone) for key, gone in removed.items()},
            "params": {key: int(self._dense_params - self._entry_weights @ gone) for key, gone in removed.items()},
            "speedup": None,
        }

    def details(self) -> dict[str, Any]:
        layers = [
            {
                "name": layer.name,
                "shape": list(layer.shape),
                "kept_shape": list(layer.shape),
                "sparsity": int(gone) / size,
            }
            for layer, gone, size in zip(self.layers, self._removed, self._lengths)
        ]
        protected = [
            {
                "name": name,
                "layers": [name],
                "width": self._widths.get(name, 0),
                "reason": reason,
                "remedy": remedy_for(reason),
            }
            for name, reason in self._reasons.items()
        ]
        details = {"groups": [], "layers": layers, "protected": protected}
        if self._options.granularity == "2:4":
            matrices = [layer for layer in self.layers if len(layer.shape) == 2]
            details["unconvertible"] = [
                {"name": layer.name, "shape": list(layer.shape), "reason": UNCONVERTIBLE}
                for layer in matrices
                if any(side % 16 for side in layer.shape)
            ]
        return details

    def restorer(self) -> Callable[[], None]:
        """A function that restores the masks. It avoids `state_dict`, whose packing takes longer than an event."""
        keep, removed = self._keep.clone(), self._removed

        def restore() -> None:
            self._keep.copy_(keep)
            self._removed = removed

        return restore

    def state_dict(self) -> dict[str, Any]:
        """The masks, packed eight entries to a byte."""
        parts = self._keep.cpu().split(self._lengths)
        return {"keep": {name: torch.from_numpy(np.packbits(part.numpy())) for name, part in zip(self.masked, parts)}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if lost := [name for name in state["keep"] if name not in self.masked]:
            raise ValueError(
                f"The saved state has masks for {', '.join(lost[:5])}, which must now stay whole. "
                "Use the `ignore` list and the model that it was saved with."
            )
        parts = [
            np.unpackbits(state["keep"][name].cpu().numpy(), count=size) if name in state["keep"] else np.ones(size)
            for name, size in zip(self.masked, self._lengths)
        ]
        self._keep.copy_(torch.from_numpy(np.concatenate([part.astype(bool) for part in parts])))
        self._removed = self._count_removed(self._keep)


def _add_traced_layers(layers: list[Layer], model: nn.Module, tracer: Tracer) -> dict[str, int]:
    """Add the parameters that some op uses as its weight, whatever their module. Returns the MACs of each layer."""
    tensors, channels, macs = named_tensors(model), tracer.channels, {}
    known = {id(tensors[layer.weight]): layer.weight for layer in layers}
    for name, use in channels.weights.items():
        if id(tensors[name]) not in known and name in channels.parameters and not is_within(name, tracer.outside):
            layers.append(Layer(name, channels.shapes[name], use.groups, use.transposed, channels.magnitudes.get(name)))
        macs[known.get(id(tensors[name]), name)] = use.macs
    return macs


def _unfit_for_2_4(layer: Layer, limit: float) -> str | None:
    if layer.transposed and not layer.flipped:
        return "sparse tensor cores don't run transposed convolutions"
    if (inputs := layer.shape[layer.input_axis]) % 4:
        return f"its input channels per group ({inputs}) are no multiple of 4"
    return "`max_sparsity` allows it less than half" if limit < 0.5 else None
