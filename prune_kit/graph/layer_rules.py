"""Rules for ops with weights: convolutions, linear layers and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from prune_kit.graph.call import Call, channels_off, register_rule, stands_for, tie_blocks, tie_runs
from prune_kit.graph.channels import Ids
from prune_kit.graph.numbers import Source
from prune_kit.graph.reasons import COMPUTES_WEIGHT, SLICES, STATISTICS
from prune_kit.model.layers import Magnitude

# With this many groups, dropping whole ones is fine-grained enough, and keeps the group width that was designed.
MANY_GROUPS = 8
CONVS = ("conv1d", "conv2d", "conv3d")
TRANSPOSED_CONVS = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
WEIGHTED_OPS = (*CONVS, *TRANSPOSED_CONVS, "linear")


def drops_whole_groups(shape: Sequence[int], groups: int) -> bool:
    return groups > 1 and (groups >= MANY_GROUPS or shape[1] == 1 or shape[0] == groups)


@register_rule(*WEIGHTED_OPS)
def weighted(call: Call) -> None:
    source, weight, bias = call.argument(0, "input"), call.argument(1, "weight"), call.argument(2, "bias")
    _layer(call, source, weight, bias, call.argument(6, "groups", 1), call.name in TRANSPOSED_CONVS)


@register_rule("torchvision.deform_conv2d")
def deformable(call: Call) -> None:
    source, weight, _, _, bias, *_, groups, offset_groups, _ = call.args
    # With no bias, the op is given a new tensor of zeros.
    _layer(call, source, weight, bias if bias in call.ledger.stored else None, groups, False)
    if offset_groups > 1 and 1 in (labels := call.channels(source)):
        tie_blocks(call, labels[1], offset_groups)
    call.declare_macs(call.output.numel() * math.prod(weight.shape[1:]))


def _layer(call: Call, source: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool) -> None:
    whole = weight.ndim > 1 and drops_whole_groups(weight.shape, groups)
    if weight.ndim < 2 or not call.declare_weight(
        weight, groups=groups, transposed=transposed, drops_whole_groups=whole
    ):
        call.protect_unread(COMPUTES_WEIGHT)
        return
    axis = source.ndim - weight.ndim + 1
    others = [other for other in range(source.ndim) if other != axis]
    incoming = channels_off(call, source, others, "runs along them").get(axis)
    own = channels_off(call, weight, range(2, weight.ndim), "runs along them")

    if whole:
        call.protect(own.get(1), "keeps the width of each group")
        each_group = tie_runs(call, own[0], groups)
        call.couple(each_group, None if incoming is None else tie_runs(call, incoming, groups))
        call.declare_size(groups, each_group)
        outgoing: Ids | None = each_group.repeat(call.output.shape[axis] // groups)
    else:
        across = own.get(0)
        if groups > 1:
            tie_blocks(call, own[0], groups)
        within = own[1][None].repeat(groups, 0).ravel() if 1 in own else None
        consumed, outgoing = (across, within) if transposed else (within, across)
        if (read := call.couple(consumed, incoming)) is not None:
            call.ledger.consumed.append(read)  # a tied decoder reads them along the encoder's outputs
    call.declare_bias(bias, outgoing)
    call.emit({} if outgoing is None else {axis: outgoing})


def _follow(call: Call, ids: Ids | None, vector: Tensor | None) -> None:
    if vector is not None:
        call.couple(ids, call.channels(vector).get(0))


def _counted_by(call: Call, attribute: str, ids: Ids | None) -> None:
    """Tie the size attribute of a norm with no tensors to its channels, since the norm warns if they differ."""
    if ids is not None and len(call.inputs) == 1:
        source = Source(call.module, attribute, None, len(ids))
        if source in call.ledger.sources:
            call.ledger.sizes.setdefault(source, ids)


@register_rule("batch_norm", "instance_norm")
def per_channel_norm(call: Call) -> None:
    source = call.argument(0, "input")
    labels = channels_off(call, source, [0, *range(2, source.ndim)], STATISTICS)
    _follow(call, labels.get(1), call.argument(1, "running_mean"))
    _follow(call, labels.get(1), call.argument(2, "running_var"))
    call.declare_scale(call.argument(3, "weight"), labels.get(1))
    call.declare_bias(call.argument(4, "bias"), labels.get(1))
    _counted_by(call, "num_features", labels.get(1))
    call.emit(labels)


@register_rule("group_norm")
def group_norm(call: Call) -> None:
    """Each group has statistics of its own, so whole groups can go, if their number is held in an attribute."""
    source, groups = call.argument(0, "input"), call.argument(1, "num_groups")
    labels = channels_off(call, source, range(2, source.ndim), STATISTICS)
    ids = labels.get(1)
    if ids is not None and not (groups > 1 and call.declare_size(groups, tie_runs(call, ids, groups))):
        call.protect(ids, STATISTICS)
    call.declare_scale(call.argument(2, "weight"), ids)
    call.declare_bias(call.argument(3, "bias"), ids)
    _counted_by(call, "num_channels", ids)
    call.emit(labels)


@register_rule("layer_norm", "rms_norm", "local_response_norm", "normalize")
def norm_along_axes(call: Call) -> None:
    source = call.argument(0, "input")
    axes: int | Sequence[int]
    if call.name in ("layer_norm", "rms_norm"):
        shape = call.argument(1, "normalized_shape")
        axes = range(-(1 if isinstance(shape, int) else len(shape)), 0)
    else:
        axes = call.argument(2, "dim", 1) if call.name == "normalize" else 1
    channels_off(call, source, [axes] if isinstance(axes, int) else axes or range(source.ndim), STATISTICS)
    # Protected channels are passed on too, so that the channels that they meet later get the same reason.
    call.emit(call.channels(source))
    call.protect_unread(STATISTICS)


@register_rule("weight_norm")
def weight_norm(call: Call) -> None:
    """The direction is the layer's weight. Along the norm's own axis the magnitude is masked instead, to avoid 0/0."""
    direction, magnitude, axis = call.argument(0, "v"), call.argument(1, "g"), call.argument(2, "dim", 0)
    names = call.ledger.names
    if direction in names and magnitude in names and direction.ndim > 1:
        axis = axis if axis == -1 else axis % direction.ndim
        labels = call.channels(direction)
        call.couple(labels.get(axis), call.channels(magnitude).get(axis))
        call.ledger.magnitudes[names[direction]] = Magnitude(names[magnitude], axis)
        call.ledger.biases.add(names[magnitude])
        call.emit(labels)
        stands_for(call, direction)


@register_rule("embedding")
def embedding(call: Call) -> None:
    """An embedding table is not scored. It is cut with the channels that it is added to."""
    labels = channels_off(call, call.argument(1, "weight"), [0], SLICES)
    if call.argument(3, "max_norm") is not None:
        call.protect(labels.get(1), STATISTICS)
    call.emit({call.output.ndim - 1: labels[1]} if labels else {})


@register_rule("prelu")
def prelu(call: Call) -> None:
    labels, slopes = call.channels(call.argument(0, "input")), call.argument(1, "weight")
    if slopes.numel() > 1:
        _follow(call, labels.get(1), slopes)
    call.emit(labels)
