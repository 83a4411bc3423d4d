"""Rules for ops with weights: convolutions, linear layers and norms."""

from __future__ import annotations

from torch import Tensor

from prune_kit.graph.call import Call, channels_off, register_rule, tie_blocks, tie_runs
from prune_kit.graph.channels import Ids

# With this many groups, dropping whole ones is fine-grained enough, and keeps the group width that was designed.
MANY_GROUPS = 8
CONVS = ("conv1d", "conv2d", "conv3d")
TRANSPOSED_CONVS = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
WEIGHTED_OPS = (*CONVS, *TRANSPOSED_CONVS, "linear")
STATISTICS = "takes statistics across them, which would change"


@register_rule(*WEIGHTED_OPS)
def weighted(call: Call) -> None:
    source, weight, bias = call.argument(0, "input"), call.argument(1, "weight"), call.argument(2, "bias")
    groups, transposed = call.argument(6, "groups", 1), call.name in TRANSPOSED_CONVS
    whole = groups > 1 and (groups >= MANY_GROUPS or weight.shape[1] == 1 or weight.shape[0] == groups)
    if weight.ndim < 2 or not call.declare_weight(
        weight, groups=groups, transposed=transposed, drops_whole_groups=whole
    ):
        call.protect_unread("computes its weight (weight norm, a parametrization or an earlier pruning mask)")
        return
    axis = source.ndim - weight.ndim + 1
    others = [other for other in range(source.ndim) if other != axis]
    incoming = channels_off(call, source, others, "runs along them").get(axis)
    own = channels_off(call, weight, range(2, weight.ndim), "runs along them")

    if whole:
        call.protect(own.get(1), "keeps the width of each group")
        each_group = tie_runs(call, own[0], groups)
        call.couple(each_group, None if incoming is None else tie_runs(call, incoming, groups))
        outgoing: Ids | None = each_group.repeat(call.output.shape[axis] // groups)
    else:
        across = own.get(0)
        if groups > 1:
            tie_blocks(call, own[0], groups)
        within = own[1][None].repeat(groups, 0).ravel() if 1 in own else None
        consumed, outgoing = (across, within) if transposed else (within, across)
        call.couple(consumed, incoming)
    call.declare_bias(bias, outgoing)
    call.emit({} if outgoing is None else {axis: outgoing})


def _follow(call: Call, ids: Ids | None, vector: Tensor | None) -> None:
    if vector is not None:
        call.couple(ids, call.channels(vector).get(0))


@register_rule("batch_norm", "instance_norm")
def per_channel_norm(call: Call) -> None:
    source = call.argument(0, "input")
    labels = channels_off(call, source, [0, *range(2, source.ndim)], STATISTICS)
    _follow(call, labels.get(1), call.argument(1, "running_mean"))
    _follow(call, labels.get(1), call.argument(2, "running_var"))
    call.declare_scale(call.argument(3, "weight"), labels.get(1))
    call.declare_bias(call.argument(4, "bias"), labels.get(1))
    call.emit(labels)


@register_rule("layer_norm", "rms_norm", "group_norm", "local_response_norm", "normalize")
def cross_channel_norm(call: Call) -> None:
    call.protect_unread(STATISTICS)


@register_rule("prelu")
def prelu(call: Call) -> None:
    labels, slopes = call.channels(call.argument(0, "input")), call.argument(1, "weight")
    if slopes.numel() > 1:
        _follow(call, labels.get(1), slopes)
    call.emit(labels)
