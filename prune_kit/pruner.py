"""The engine: plain PyTorch, with no Lightning in it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.refit import refit
from prune_kit.channel_pruning import ChannelPruning
from prune_kit.checkpoints import FORMAT_VERSION, check_format
from prune_kit.copying import Model, plain_copy, scratch_copy
from prune_kit.criteria import Criterion, Taylor
from prune_kit.cuts import DENSE_SHAPES, dense_shapes
from prune_kit.entry_pruning import EntryPruning
from prune_kit.example import Example
from prune_kit.layers import SumsByLayer, check_finite, find_layers, pair_sums
from prune_kit.live import LiveTensors
from prune_kit.naming import named_tensors, tensor_slots, tensors_matching
from prune_kit.ops import apply_masks_
from prune_kit.optimizers import Attachment, forget_autograd_shapes, sliced_state, unwrapped
from prune_kit.options import CHANNEL_CRITERIA, Options, check_number
from prune_kit.penalty import group_lasso
from prune_kit.sharding import local, local_rows, sharded_modules, whole
from prune_kit.strategy import Evidence, Strategy
from prune_kit.zeroing import Zeroing


class Pruner:
    """Holds the masks of one model, and leaves no hook or extra tensor on it. docs/options.md lists the options.

    Building it checks the options and the target's reach, rehearses the shrink, and changes nothing.
    """

    _plans_at_once = True

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any = None,
        *,
        example_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._options = Options.parse(options)
        self._example = Example.of(example_inputs, example_kwargs)
        _check_model(model, self._example, self._options)
        live, self._sharded = model, sharded_modules(model)
        if self._sharded:
            if self._options.speedup:
                raise ValueError("speedup can't be used with a sharded model. Give keep_macs instead.")
            model = plain_copy(model)  # gathered once, for the analysis
        ignored = {name for pattern in self._options.ignore for name in tensors_matching(model, pattern, "ignore")}
        limits: dict[str, float] = {}
        for pattern, limit in self._options.limits.items():  # a later pattern overrides an earlier one
            limits |= dict.fromkeys(tensors_matching(model, pattern, "max_sparsity"), limit)
        kind = ChannelPruning if self._options.granularity == "channel" else EntryPruning
        self._strategy: Strategy = kind(model, self._example, self._options, ignored, limits)

        self._shapes = {name: list(tensor.shape) for name, tensor in named_tensors(model).items()}
        self._dense_shapes = {name: list(shape) for name, shape in dense_shapes(model).items()}
        first = self._strategy.layers if self._strategy.scores_pairs else []
        listed = {layer.weight for layer in first}
        others = [layer for layer in find_layers(model, self._example.outside)[0] if layer.weight not in listed]
        self._scored = first + [layer for layer in others if len(layer.shape) > 2]
        self._strategy_pairs = sum(layer.pairs for layer in first)
        self._zeroing = Zeroing()
        self._attachments: WeakKeyDictionary[Optimizer, Attachment] = WeakKeyDictionary()
        self._taylor = Taylor()
        self._snapshot: dict[str, Tensor] | None = None
        # Ranks are often seeded apart, and must still draw the same random scores.
        self._seed = (
            0 if torch.distributed.is_available() and torch.distributed.is_initialized() else torch.initial_seed()
        )
        self._events = 0
        self._progress = 0.0
        self._shrunk = False
        self.filter_sums: Mapping[str, Tensor] = {}
        """The [K, C] sums of |w| that the latest `step` saw, by layer name."""
        self._follow(live)
        if self._plans_at_once:
            self._plan()

    @property
    def progress(self) -> float:
        return self._progress

    @property
    def protected(self) -> dict[str, str]:
        """Why each layer's channels, or each layer, stay whole."""
        return {entry["name"]: entry["reason"] for entry in self._strategy.details()["protected"]}

    def summary(self) -> dict[str, Any]:
        """Costs, groups, layers and what is protected, as plain values fit for JSON."""
        head = {"granularity": self._options.granularity, "progress": self._progress}
        return head | self._strategy.totals() | self._strategy.details()

    @torch.no_grad()
    def step(self, progress: float, *, calibration: Iterable[Any] | None = None) -> None:
        """Score the weights, and zero in place as many as take the model `progress` (0 to 1) of the way to its target.

        Masks only grow. With `calibration`, an iterable of input batches, the weights that stay are refitted.
        """
        check_number("progress", progress, lambda value: 0 <= value <= 1, "from 0 to 1")
        l1 = self._score()
        if progress <= self._progress or self._shrunk:
            if l1 is not None and not l1.sum().isfinite():
                check_finite(self._scored, list(self.filter_sums.values()), "weights")
        elif calibration is None:
            self._strategy.select(progress, self._evidence(l1, None))
        else:
            self._select_and_refit(progress, l1, calibration)
        if progress > self._progress:
            self._progress, self._events, self._taylor = float(progress), self._events + 1, Taylor()
        self._apply_masks()

    def _select_and_refit(self, progress: float, l1: Tensor | None, calibration: Iterable[Any]) -> None:
        if self._sharded:
            raise ValueError("calibration can't be used with a sharded model.")
        weights = self._weights()
        check_finite(self._strategy.layers, weights, "weights")
        batches = Batches(calibration, self._example, scratch_copy(self._model))
        before = self._strategy.state_dict()
        try:
            self._strategy.select(progress, self._evidence(l1, batches))
            masks = self._strategy.masks(weights[0].device)
            refitted = refit(batches, self._strategy.layers, list(zip(self._strategy.masked, masks)))
        except BaseException:
            self._strategy.load_state_dict(before)
            raise
        tensors = self._live.by_name()
        for name, values in refitted.items():
            tensors[name].copy_(values)

    def attach(self, optimizer: Optimizer) -> Attachment:
        """Zero the pruned weights again after each of the optimizer's steps, until `.remove()` on the result."""
        optimizer = unwrapped(optimizer)
        if optimizer in self._attachments:
            self._attachments[optimizer].remove()
        self._attachments[optimizer] = Attachment(optimizer, self._observe_gradients, self._apply_masks)
        return self._attachments[optimizer]

    @torch.compiler.disable
    @torch.no_grad()
    def mask_gradients(self) -> None:
        """Zero the pruned weights' gradients, which would otherwise use up the norm that clipping allows.

        A filter of zeros before a norm gets one that is hundreds of times the rest. A pruned channel passes none on.
        """
        if self._events and isinstance(self._strategy, EntryPruning):
            weights = zip(self._strategy.masked, self._masked_tensors())
            self._mask({name: weight.grad for name, weight in weights if weight.grad is not None})

    def penalty(self) -> Tensor:
        """A group-lasso term to scale and add to the loss. It traces with `fullgraph=True`."""
        if self._sharded:
            raise ValueError("The penalty can't be used with a sharded model.")
        return group_lasso(self._weights(), self._options.granularity)

    def shrink(self) -> Any:
        """A smaller copy of the model, checked against the masked one. Granularities but "channel" keep the shapes."""
        smaller = plain_copy(self._model)
        if not self._shrunk:
            self._mask(named_tensors(smaller))
            self._check_shrink(smaller)
            self._strategy.cuts().apply(smaller)
        return smaller

    def shrink_in_place(self) -> None:
        """Shrink the live model, and the state of the attached optimizers with it, so that training goes on faster."""
        if self._progress < 1:
            raise RuntimeError(f"The model can shrink in place only at progress 1; it is at {self._progress:g}.")
        if self._shrunk or not isinstance(self._strategy, ChannelPruning):
            return
        if self._sharded:
            raise ValueError("A sharded model can't shrink in place. shrink() gathers a smaller copy.")
        self._check_shrink(self._model)
        self._cut_live_model()

    def _cut_live_model(self) -> None:
        cuts, tensors = self._strategy.cuts(), named_tensors(self._model)
        states = [(optimizer, sliced_state(optimizer, tensors, cuts)) for optimizer in self._attachments]
        self._apply_masks()
        cuts.apply(self._model)
        forget_autograd_shapes(tensors[name] for name in cuts.kept)
        for optimizer, state in states:
            optimizer.state.update(state)
        self._shrunk, self._snapshot = True, None

    def _check_shrink(self, model: nn.Module) -> None:
        if isinstance(self._strategy, ChannelPruning):
            self._strategy.check_shrink(model)

    def snapshot(self) -> None:
        """Remember the model's parameters and buffers for `rewind`."""
        tensors = self._live.by_name().items()
        self._snapshot = {name: whole(tensor.detach()).to("cpu", copy=True) for name, tensor in tensors}

    @torch.no_grad()
    def rewind(self) -> None:
        """Put the weights that are still kept back to their values at `snapshot`, as for a lottery ticket."""
        if self._snapshot is None:
            raise RuntimeError("There is nothing to rewind to: call snapshot() first.")
        tensors = self._live.by_name()
        for name, values in self._snapshot.items():
            local(tensors[name]).copy_(local_rows(tensors[name], values))
        self._apply_masks()

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only, so that it loads with `weights_only=True`."""
        return {
            "format_version": FORMAT_VERSION,
            "options": self._options.describe(),
            "progress": self._progress,
            "events": self._events,
            "seed": self._seed,
            "shapes": self._shapes,
            "dense_shapes": self._dense_shapes,
            "masks": self._strategy.state_dict(),
            "cuts": self._strategy.cuts().state_dict(),
            "shrunk": self._shrunk,
            "taylor": self._taylor.total,
            "snapshot": self._snapshot,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the masks and apply them. A model that had shrunk in place does so again; load its weights next."""
        check_format(state, "The pruner's state")
        saved, now = state["options"], self._options.describe()
        if saved["granularity"] != now["granularity"]:
            raise ValueError(
                f"The state was saved with granularity={saved['granularity']!r}, not {now['granularity']!r}."
            )
        if differing := [
            name for name in self._shapes | state["shapes"] if self._shapes.get(name) != state["shapes"].get(name)
        ]:
            raise ValueError(f"The state was saved for another model: {differing[0]} is missing or has another shape.")
        if self._shrunk and not (
            state["shrunk"] and torch.equal(state["masks"]["keep"].cpu(), self._strategy.state_dict()["keep"])
        ):
            raise ValueError(
                "The model has shrunk in place, and this state has other masks. Load it with a fresh model."
            )
        progress = self._options.progress_after(saved, state["progress"])
        if state["shrunk"] and progress < 1:
            raise ValueError("The saved model had already shrunk in place, so its target can't change. Prune it anew.")
        self._strategy.load_state_dict(state["masks"])
        if isinstance(self._strategy, ChannelPruning) and saved["speedup"] != now["speedup"]:
            self._strategy.plan = None
        self._progress, self._events, self._seed = progress, state["events"], state["seed"]
        self._taylor.total = state["taylor"] if saved["ignore"] == now["ignore"] else None
        self._snapshot = state["snapshot"]
        if state["shrunk"] and not self._shrunk:
            self._cut_live_model()
        self._apply_masks()

    def _score(self) -> Tensor | None:
        """One call of the op for all convs, and for whatever else the strategy scores by (K,C) sums."""
        if not self._scored:
            return None
        with torch._C._AutoDispatchBelowAutograd():  # an event has no use for the op's autograd wrapper
            sums = pair_sums(self._scored_weights())
        self.filter_sums = SumsByLayer(self._scored, sums)
        return sums.flat

    def _criterion(self, calibrated: bool) -> Criterion:
        criterion = self._options.criterion or ("second_order" if calibrated else "l1")
        if criterion == "second_order" and not calibrated:
            raise ValueError("criterion='second_order' needs calibration batches.")
        return criterion

    def _evidence(self, l1: Tensor | None, batches: Batches | None, criterion: Criterion | None = None) -> Evidence:
        criterion = criterion or self._criterion(batches is not None)
        weights = self._weights()
        if criterion == "taylor" and self._taylor.total is None and all(weight.grad is None for weight in weights):
            raise ValueError(
                "criterion='taylor' needs gradients: attach the optimizer and train, or call backward, first."
            )
        own = l1[: self._strategy_pairs] if l1 is not None and self._strategy.scores_pairs else None
        tensors = self._live.by_name() if criterion in CHANNEL_CRITERIA else {}
        return Evidence(criterion, tensors, weights, own, self._taylor, self._seed + self._events, batches)

    @torch.no_grad()
    def _plan(self) -> None:
        """Fix the widths that give the speed-up, unless a loaded state has."""
        if self._options.speedup and isinstance(self._strategy, ChannelPruning) and self._strategy.plan is None:
            self._strategy.plan_speedup(self._evidence(self._score(), None, "lamp"))

    @torch.compiler.disable
    @torch.no_grad()
    def _observe_gradients(self, optimizer: Optimizer) -> None:
        if self._options.criterion != "taylor" or self._progress >= 1:
            return
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        weights = self._weights()
        gradients = [weight.grad if id(weight) in own else None for weight in weights]
        self._taylor.observe(weights, gradients, self._strategy.reduce)

    @torch.compiler.disable
    @torch.no_grad()
    def _apply_masks(self, optimizer: Optimizer | None = None) -> None:
        if self._shrunk or not self._events:
            return
        tensors = self._masked_tensors()
        self._zeroing(tensors, self._strategy.masks(tensors[0].device), optimizer)

    @torch.no_grad()
    def _mask(self, tensors: Mapping[str, Tensor]) -> None:
        """Apply the masks to tensors shaped like the model's, such as their running averages."""
        masks = self._strategy.masks(self._masked_tensors()[0].device)
        pairs = [(tensors[name], mask) for name, mask in zip(self._strategy.masked, masks) if name in tensors]
        apply_masks_([local(tensor) for tensor, _ in pairs], [local_rows(t, mask.to(t.device)) for t, mask in pairs])

    def _can_score(self) -> bool:
        return self._options.criterion != "taylor" or self._taylor.total is not None

    def _decisions(self) -> dict[str, Any]:
        return {"masks": self._strategy.state_dict(), "progress": self._progress, "events": self._events}

    @torch.no_grad()
    def _adopt(self, decisions: Mapping[str, Any]) -> None:
        """Take over what the pruner of an equal model, on another rank, has decided."""
        self._score()
        self._strategy.load_state_dict(decisions["masks"])
        if decisions["events"] != self._events:
            self._progress, self._events, self._taylor = decisions["progress"], decisions["events"], Taylor()
        self._apply_masks()

    def _follow(self, model: nn.Module) -> None:
        """Go on with a model that has the same tensors in other modules."""
        self._model, self._live = model, LiveTensors(model)
        self._weights = self._live.getter(layer.weight for layer in self._strategy.layers)
        self._scored_weights = self._live.getter(layer.weight for layer in self._scored)
        self._masked_tensors = self._live.getter(self._strategy.masked)
        if isinstance(self._strategy, ChannelPruning):
            self._strategy.model = model
        for name, (module, attribute) in tensor_slots(model).items():
            if name in self._dense_shapes and list(getattr(module, attribute).shape) != self._dense_shapes[name]:
                vars(module).setdefault(DENSE_SHAPES, {})[attribute] = tuple(self._dense_shapes[name])


class UnplannedPruner(Pruner):
    """Measures for `speedup` only when it must, so that a saved plan or calibration data can come first."""

    _plans_at_once = False


def prune(model: Model, example_inputs: Any, calibration: Iterable[Any] | None = None, **options: Any) -> Model:
    """Prune in one shot: return a smaller copy, and leave `model` alone.

    `calibration` is an iterable of input batches or a DataLoader. With it, the weights that stay are refitted.
    """
    _check_model(model, Example.of(example_inputs, options.get("example_kwargs")), None)
    working = plain_copy(model)
    if options.get("criterion") == "taylor":
        for original, duplicate in zip(model.parameters(), working.parameters()):
            duplicate.grad = original.grad
    pruner = UnplannedPruner(working, example_inputs, **options)
    pruner.step(1.0, calibration=calibration)
    pruner.shrink_in_place()
    working.zero_grad()
    return working


def _check_model(model: nn.Module, example: Example, options: Options | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module; got a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("A TorchScript module can't be pruned. Prune the eager model, then script the result.")
    devices: dict[torch.device, str] = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} belongs to a lazy module and has no shape yet. Run the model once first.")
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values to score.")
        devices.setdefault(parameter.device, name)
    if len(devices) > 1:
        places = " and ".join(f"{name} is on {device}" for device, name in devices.items())
        raise ValueError(f"The model must be on one device, but {places}.")
    if options and not (example.args or example.kwargs) and (options.granularity == "channel" or options.keep_macs):
        raise ValueError("example_inputs is needed to find coupled channels and to count MACs.")
