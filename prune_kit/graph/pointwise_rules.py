"""Rules for ops that treat each channel on its own: arithmetic, activations, pooling and reductions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from prune_kit.graph.call import Call, channels_off, register_rule, stands_for, tie_blocks
from prune_kit.graph.channels import Labels
from prune_kit.graph.numbers import Number
from prune_kit.graph.reasons import MIXES, REDUCES, SINGULAR
from prune_kit.model.nested import tensors_in

POINTWISE = """
    add radd iadd sub rsub isub subtract mul rmul imul multiply neg negative abs square exp expm1 log1p sin cos erf sign
    floor ceil round clamp clamp_min clamp_max clip maximum minimum lerp addcmul where masked_fill nan_to_num
    gt ge lt le eq ne and or invert logical_and logical_or logical_not expand_as zeros_like ones_like full_like
    relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid tanh hardtanh hardswish hardsigmoid softplus softsign
    log_sigmoid tanhshrink softshrink hardshrink threshold rrelu
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
"""
COPIES = "contiguous clone detach data to type type_as float double half bfloat16 cpu cuda requires_grad"
POOLS = "max_pool avg_pool adaptive_max_pool adaptive_avg_pool max_unpool"
NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
OFFSETS = ("add", "radd", "iadd", "clamp", "clamp_min", "clip")


def aligned(call: Call, tensors: Sequence[Tensor]) -> Labels:
    """Couple the axes that broadcasting lines up."""
    shape = call.output.shape
    operands = [(tensor, call.channels(tensor), len(shape) - tensor.ndim) for tensor in tensors]
    labels = {}
    for axis, size in enumerate(shape):
        widths = [
            own.get(axis - offset)
            for tensor, own, offset in operands
            if axis >= offset and tensor.shape[axis - offset] == size
        ]
        if (ids := call.couple(*widths)) is not None:
            labels[axis] = ids
    return labels


@register_rule(*POINTWISE.split())
def pointwise(call: Call) -> None:
    if isinstance(call.output, Tensor):
        call.emit(aligned(call, call.inputs))
        offset = call.argument(1, "other", call.kwargs.get("min")) if call.name in OFFSETS else None
        if isinstance(offset, int | float) and offset > 0:
            call.ledger.nonzero[call.output] = True


def _protect_if_masked(call: Call, operand: object) -> None:
    # A masked channel is all zeros, and one infinity or NaN in it would spread through the zeroed columns.
    if isinstance(operand, Tensor) and not call.is_constant(operand) and operand not in call.ledger.nonzero:
        channels_off(call, operand, range(operand.ndim), SINGULAR)


@register_rule("sqrt", "rsqrt", "log", "log2", "log10", "reciprocal", "rdiv", "rtruediv")
def singular_at_zero(call: Call) -> None:
    _protect_if_masked(call, call.argument(0, "input"))
    pointwise(call)
    if call.name == "sqrt" and call.argument(0, "input") in call.ledger.nonzero:
        call.ledger.nonzero[call.output] = True


@register_rule("div", "divide", "true_divide", "truediv", "itruediv", "idiv")
def divide(call: Call) -> None:
    _protect_if_masked(call, call.argument(1, "other"))
    pointwise(call)


@register_rule("pow", "ipow")
def power(call: Call) -> None:
    exponent = call.argument(1, "exponent")
    if isinstance(exponent, Tensor) or exponent < 1:
        _protect_if_masked(call, call.argument(0, "input"))
    pointwise(call)


@register_rule(*COPIES.split())
def copy(call: Call) -> None:
    labels = [call.channels(tensor) for tensor in call.inputs]  # a second tensor only lends its dtype
    call.emit(labels[0])
    stands_for(call, call.inputs[0])


@register_rule(*(prefix + fill for prefix in ("", "new_") for fill in ("zeros", "ones", "empty", "full")))
def fill(call: Call) -> None:
    """The rule for `zeros` and the like. An axis whose size is an attribute can be cut, as in an RNN's first state."""
    sizes = call.args
    if call.name.startswith("new_"):
        call.channels(sizes[0])
        sizes = sizes[1:]
    sizes = call.kwargs.get("size", sizes[0] if sizes and isinstance(sizes[0], Sequence) else sizes)
    call.emit(free_sides(call, dict(enumerate(sizes))))


def free_sides(call: Call, sizes: Mapping[int, object]) -> Labels:
    """New ids for those axes of the output whose size came from an attribute."""
    labels = {axis: call.ledger.new(size) for axis, size in sizes.items() if isinstance(size, Number) and size > 1}
    return {axis: ids for axis, ids in labels.items() if call.declare_size(sizes[axis], ids)}


@register_rule(*(f"{pool}{rank}d{tail}" for pool in POOLS.split() for rank in "123" for tail in ("", "_with_indices")))
def pool(call: Call) -> None:
    spatial = range(-int(call.name.removesuffix("_with_indices")[-2]), 0)
    values, *indices = (channels_off(call, tensor, spatial, MIXES) for tensor in call.inputs)
    for other in indices:
        for axis in values.keys() | other.keys():
            call.couple(values.get(axis), other.get(axis))
    call.emit(values)


@register_rule("interpolate", "grid_sample", "torchvision.roi_align", "torchvision.roi_pool")
def resample(call: Call) -> None:
    source = call.argument(0, "input")
    call.emit(channels_off(call, source, [0, *range(2, source.ndim)], MIXES))


@register_rule("pad")
def pad(call: Call) -> None:
    padded = {-1 - side // 2 for side, amount in enumerate(call.argument(1, "pad")) if amount}
    call.emit(channels_off(call, call.argument(0, "input"), padded, "pads them"))


def _axes(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return [axis % max(rank, 1) for axis in listed]


@register_rule("softmax", "log_softmax", "softmin", "cumsum")
def along_one_axis(call: Call) -> None:
    source = call.argument(0, "input")
    call.emit(channels_off(call, source, _axes(call.argument(1, "dim"), source.ndim), MIXES))


@register_rule("flip", "roll")
def reorder(call: Call) -> None:
    source = call.argument(0, "input")
    dims = call.argument(2, "dims") if call.name == "roll" else call.kwargs.get("dims", sizes_of(call))
    call.emit(channels_off(call, source, _axes(dims, source.ndim), "reorders them"))


def sizes_of(call: Call) -> list[int]:
    """The integers of `x.op(1, 2)`, `x.op((1, 2))` or `x.op(size=(1, 2))`."""
    given = (*call.args[1:], *(value for key, value in call.kwargs.items() if key != "input"))
    return list(given[0] if given and isinstance(given[0], Sequence) else given)


@register_rule("mean", "sum", "amax", "amin", "max", "min", "var", "std", "var_mean", "std_mean", "logsumexp", *NORMS)
def reduce(call: Call) -> None:
    if len(call.inputs) > 1:  # max and min of two tensors
        pointwise(call)
        return
    source, dims = call.inputs[0], call.argument(2 if call.name in NORMS else 1, "dim", call.kwargs.get("axis"))
    reduced = _axes(None if isinstance(dims, bool) else dims, source.ndim)
    labels = call.channels(source)
    # nn.MultiheadAttention averages over its heads a result that most callers drop.
    across = [(labels.pop(axis), f"{call.place} {REDUCES}") for axis in reduced if axis in labels]
    for tensor in tensors_in(call.output):
        call.ledger.if_used[tensor] = across
    if next(tensors_in(call.output)).ndim < source.ndim:
        labels = {axis - sum(other < axis for other in reduced): ids for axis, ids in labels.items()}
    call.emit(labels)


@register_rule("glu")
def gated_linear_unit(call: Call) -> None:
    source = call.argument(0, "input")
    labels, axis = call.channels(source), call.argument(1, "dim", -1) % source.ndim
    if axis in labels:
        labels[axis] = tie_blocks(call, labels[axis], 2)
    call.emit(labels)
