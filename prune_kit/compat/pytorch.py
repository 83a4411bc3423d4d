"""Private names of PyTorch that have no public equal. tests/compat/test_pytorch.py checks each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import CodeType
from typing import Any

import torch
import torch._dynamo
import torch._dynamo.pgo
from torch import Tensor, nn

# The bases of all convs and of all batch norms, users' subclasses included.
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.conv import _ConvNd as Conv

# What `parametrizations.weight_norm` registers.
from torch.nn.utils.parametrizations import _WeightNorm as WeightNormStep

# torch.utils.pytree needs optree, and doesn't know the containers that libraries register with this one.
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from prune_kit.compat.patching import replaced

__all__ = ["BatchNorm", "Conv", "WeightNormStep", "tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dict itself: getattr is too slow for every optimizer step, and would run a parametrization."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this lists a child once for each name that it has."""
    return module._modules


def pre_hooks(module: nn.Module) -> dict[int, Any]:
    """A hook's handle can't be saved or copied with its module, so a hook is looked up here."""
    return module._forward_pre_hooks


def post_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def invalidate_guards(module: nn.Module) -> None:
    """Compiled code of torch 2.11 checks a module's shapes again only if the dicts that hold them were written to."""
    for held in (module._parameters, module._buffers):
        entries: dict[str, Any] = dict(held)
        held.clear()
        held.update(entries)


def uncompiled_module(module: Any) -> Any:
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def uncompiled_function(value: Any) -> Callable[..., Any] | None:
    """What `torch.compile` wrapped, or None if `value` is no compiled function."""
    return torch._dynamo.eval_frame.innermost_fn(value) if hasattr(value, "_torchdynamo_orig_callable") else None


@contextmanager
def compiling_aside(note: Callable[[CodeType], None]) -> Iterator[None]:
    """`note` gets the code of each frame that is compiled. The limit for one code object is that for all of them.

    The sizes that Dynamo sees are not remembered, or it would make them dynamic in the user's own compile.
    """
    with (
        torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit),
        torch._dynamo.convert_frame.register_bytecode_hook(lambda code, new_code: note(code)),
        replaced(torch._dynamo.pgo, _CODE_STATE=None),
    ):
        yield


def forget_compiled(code: CodeType) -> None:
    """Drop only this compiled code. `torch.compiler.reset` would also drop all that the user has compiled."""
    torch._dynamo.eval_frame.remove_from_cache(code)


def library_op_name(op: Any) -> str | None:
    """The "namespace.name" of any form of a `torch.ops` entry."""
    if isinstance(op, torch.library.CustomOpDef):
        op = op._opoverload
    if isinstance(op, torch._ops.OpOverload):
        op = op.overloadpacket
    return str(op) if isinstance(op, torch._ops.OpOverloadPacket) else None


def below_autograd() -> AbstractContextManager[Any]:
    """Skips a custom op's autograd wrapper, which costs more than its kernel even under no_grad."""
    return torch._C._AutoDispatchBelowAutograd()


def raw_stream(device: int) -> int:
    """The current CUDA stream's handle, read as Triton does, since a Stream object costs more than a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def write_count(tensor: Tensor) -> int:
    return tensor._version


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def multiply_each(tensors: Sequence[Tensor], factors: Sequence[Tensor]) -> Sequence[Tensor]:
    """One launch for the whole list."""
    return torch._foreach_mul(list(tensors), list(factors))


def divide_each_(tensors: Sequence[Tensor], divisors: Sequence[float]) -> None:
    torch._foreach_div_(list(tensors), list(divisors))


def forgo_fused_encoder(module: nn.Module) -> None:
    """The fast paths of PyTorch's encoder read their submodules' weights instead of calling the submodules."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def module_metadata(state_dict: Any) -> dict[str, dict[str, Any]]:
    """What each module's state_dict hooks were handed to write to. `torch.save` keeps it."""
    return getattr(state_dict, "_metadata", {})


def steady_cudnn_tf32(allowed: bool) -> AbstractContextManager[Any]:
    """Makes `torch.backends.cudnn.flags` leave the older TF32 flag alone.

    Reading that flag raises while it disagrees with `fp32_precision`, and writing it can't be undone.
    """
    return replaced(torch._C, _get_cudnn_allow_tf32=lambda: allowed, _set_cudnn_allow_tf32=lambda _: None)


def in_backward() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def is_transformed() -> bool:
    """Whether this runs inside `vmap`, `jvp` or the like, where a tensor has no memory of its own to hand a kernel."""
    return torch._C._are_functorch_transforms_active()
