"""What a rule sees of one traced op, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from prune_kit.compat.pytorch import library_op_name
from prune_kit.graph.channels import Channels, Ids, Labels, Product, Stored, WeightUse
from prune_kit.graph.numbers import Number
from prune_kit.graph.reasons import FIXED_WIDTH
from prune_kit.model.naming import is_within
from prune_kit.model.nested import tensors_in

Rule = Callable[["Call"], None]
RULES: dict[str, Rule] = {}


def register_rule(*ops: Callable[..., Any] | str) -> Callable[[Rule], Rule]:
    """Teach the tracer how channels pass through an op that it doesn't know. docs/graph.md lists what a rule can do.

    Args:
        *ops: Torch functions, `torch.ops` entries or their names.

    Returns:
        A decorator for the rule, which is a function that takes each call of those ops.

    Example:
        >>> import prune_kit, torch
        >>> @torch.library.custom_op("example::cube", mutates_args=())
        ... def cube(values: torch.Tensor) -> torch.Tensor:
        ...     return values**3
        >>> @prune_kit.register_rule(cube)
        ... def keeps_its_channels(call):
        ...     call.emit(call.channels(call.inputs[0]))
    """

    def register(rule: Rule) -> Rule:
        RULES.update({op if isinstance(op, str) else op_name(op): rule for op in ops})
        return rule

    return register


def op_name(op: Any) -> str:
    """One name for an op's function, method, operator and in-place forms. Library ops keep their namespace."""
    if qualified := library_op_name(op):
        return qualified
    name = getattr(op, "__name__", type(op).__name__)
    return (op.__self__.__name__ if name == "__get__" else name).strip("_")


class Call:
    """One op that ran. Its rule labels the output; inputs whose channels the rule never reads are protected.

    Labels map an axis (counted from 0) to an array with one channel id for each position on it.
    """

    def __init__(
        self, ledger: Channels, name: str, module: str, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        self.name, self.args, self.kwargs, self.output = name, args, kwargs, output
        self.inputs = list(tensors_in((args, kwargs)))
        self.ledger, self.module = ledger, module
        self.place = f"{name} in {module or 'the top-level forward'}"
        self._read: set[int] = set()
        self.weight: str | None = None  # the name of the weight that was declared last
        self.macs: list[tuple[int, str | None, list[Ids]]] = []  # as declared

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def channels(self, tensor: Tensor) -> Labels:
        """The labelled axes of `tensor`. An axis that is missing has a fixed width."""
        self._read.add(id(tensor))
        return self.ledger.labels(tensor)

    def emit(self, labels: Labels, output: Any = None) -> None:
        """Label every tensor that the op returned, or only those in `output`."""
        for tensor in tensors_in(self.output if output is None else output):
            self.ledger.assign(tensor, labels)

    def couple(self, *widths: Ids | None) -> Ids | None:
        """Remove these channels together, position by position. None is a fixed width, which protects the rest."""
        known = [ids for ids in widths if ids is not None]
        for ids in known[1:]:
            self.ledger.couple(known[0], ids)
        if known and len(known) < len(widths):
            self.protect(known[0], FIXED_WIDTH)
        return known[0] if known else None

    def protect(self, ids: Ids | None, why: str) -> None:
        """Keep these channels. `why` ends a sentence that starts with the op and its module."""
        if ids is not None:
            self.ledger.protect(ids, f"{self.place} {why}")

    def declare_weight(
        self, weight: Tensor, *, groups: int = 1, transposed: bool = False, drops_whole_groups: bool = False
    ) -> bool:
        """Make `weight` a layer, which is scored, masked and cut. Returns False for one that is computed, not stored.

        It is [outputs, inputs, ...], or [inputs, outputs, ...] if `transposed`.
        """
        stored = self.ledger.stored.get(weight)
        self.weight = stored and stored.name
        if stored:
            use = WeightUse(int(groups), transposed != stored.flipped, drops_whole_groups)
            self.ledger.weights.setdefault(stored.name, use)
        return stored is not None

    def declare_bias(self, bias: Tensor | None, ids: Ids | None) -> None:
        """`bias` is added to the channels `ids`, so it is masked and cut with them."""
        self._declare_vector(bias, ids, self.ledger.biases)

    def declare_scale(self, scale: Tensor | None, ids: Ids | None) -> None:
        """Like `declare_bias`, for a norm's scale, which `criterion="bn_scale"` also reads."""
        self._declare_vector(scale, ids, self.ledger.norm_scales)

    def _declare_vector(self, vector: Tensor | None, ids: Ids | None, record: set[str]) -> None:
        if vector is not None:
            self.couple(ids, self.channels(vector).get(0))
            if stored := self.ledger.stored.get(vector):
                record.add(stored.name)

    def declare_macs(self, macs: int, *, along: Iterable[Ids | None] = ()) -> None:
        """Declare the op's multiply-adds, which replace the count of PyTorch's FLOP counter.

        They shrink with the widths `along`, or if none are given, with the weight that was declared last.
        """
        self.macs.append((int(macs), self.weight, [ids for ids in along if ids is not None]))

    def declare_size(self, size: Any, ids: Ids | None) -> bool:
        """Declare that the argument `size` is the number of channels in `ids`.

        Returns True if it came from a module's attribute, which is then updated by each cut.
        """
        ledger = self.ledger
        sources = tuple(
            source
            for source in (size.sources if isinstance(size, Number) else ())
            # A cache may return an equal number that came from a sibling module, or from another model.
            if source in ledger.sources
            and (is_within(source.module, [self.module]) or is_within(self.module, [source.module]))
        )
        if not sources:
            return False
        if ids is None:
            ledger.fixed_sizes.update(sources if size.direct else ())
        elif size.direct:
            ledger.couple(ledger.sizes.setdefault(sources[0], ids), ids)
        else:
            ledger.multiples.append((sources, ids))
        return True

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of the model's own, or computed from those alone."""
        return tensor in self.ledger.constants

    def fixed(self, count: int) -> Ids:
        """Ids for channels that can never go."""
        ids = self.ledger.new(count)
        self.couple(ids, None)
        return ids

    def protect_unread(self, why: str) -> None:
        """Keep the channels of every input that the rule has not read."""
        for tensor in self.inputs:
            if id(tensor) not in self._read:
                for ids in self.ledger.labels(tensor).values():
                    self.protect(ids, why)


def stands_for(call: Call, source: Tensor, *, flips: bool = False) -> None:
    """If `source` is a stored tensor, the op's results can still be declared as that weight or bias."""
    if stored := call.ledger.stored.get(source):
        for tensor in tensors_in(call.output):
            call.ledger.stored.setdefault(tensor, Stored(stored.name, stored.flipped != flips))


def is_parameter(call: Call, tensor: Tensor) -> bool:
    stored = call.ledger.stored.get(tensor)
    return stored is not None and stored.name in call.ledger.parameters


def defer_product(call: Call, whole: Ids, factors: list[Ids], inferred: int | None, why: str) -> None:
    call.ledger.products.append(Product(whole, factors, inferred, f"{call.place} {why}"))


def channels_off(call: Call, tensor: Tensor, axes: Iterable[int], why: str) -> Labels:
    """The labels of `tensor` apart from those on `axes`, which are protected."""
    labels = call.channels(tensor)
    for axis in axes:
        call.protect(labels.pop(axis % max(tensor.ndim, 1), None), why)
    return labels


def tie_blocks(call: Call, ids: Ids, blocks: int) -> Ids:
    """Couple equal blocks of channels, so that all lose the same positions. Returns the ids of one block."""
    rows = ids.reshape(blocks, -1)
    call.couple(rows[0], rows)
    return rows[0]


def tie_runs(call: Call, ids: Ids, runs: int) -> Ids:
    """Couple each run of neighbouring channels, so that it is removed as a whole. Returns one id for each run."""
    rows = ids.reshape(runs, -1)
    call.couple(rows[:, :1], rows)
    return rows[:, 0]
