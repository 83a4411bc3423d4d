"""Tracing a model into the program that every exported format starts from, and saving that as a .pt2 file."""

from __future__ import annotations

import inspect
import io
import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from prune_kit.compat.patching import replaced
from prune_kit.exporting.sizes import BATCH, FreeSize, inputs_of, traced
from prune_kit.model.copying import device_of
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example


def export_program(
    network: nn.Module, example: Example, sizes: Sequence[FreeSize], returned: Callable[[Any], Any]
) -> ExportedProgram:
    """`network` must be ours. The program gives what `returned` makes of its output."""
    call = Example(*traced(example, sizes).inputs_for(network))
    # A model may keep tensors for the latest shape, such as a detector's anchors, and compare each shape with that.
    # The tracer knows that a free batch is not 1, so after such a batch the comparison ties it to no size.
    with suppress(Exception):  # the user's forward can raise anything
        traced(call, [size._replace(traced=1) for size in sizes if size.kind == BATCH]).run(network)
    shapes, axes = torch.export.ShapesCollection(), [dict[int, Any]() for _ in inputs_of(call)]
    for size in sizes:
        for place, axis in size.axes:
            axes[place][axis] = Dim.DYNAMIC if size.kind == BATCH else Dim.AUTO
    for tensor, free in zip(inputs_of(call), axes):
        if free:
            shapes[tensor] = free
    # A hook, since a wrapper would rename the inputs and the weights.
    hook = network.register_forward_hook(lambda _, __, output: returned(output))
    try:
        with hook, _naming_keywords(network, call.kwargs), torch.autocast(device_of(network).type, enabled=False):
            return torch.export.export(network, call.args, dict(call.kwargs), dynamic_shapes=shapes if sizes else None)
    except Exception as error:  # the user's forward can raise anything
        raise ValueError(f"torch.export can't trace this model ({first_line(error)}).{_place_of(error)}") from error


def _naming_keywords(network: nn.Module, keywords: Iterable[str]) -> AbstractContextManager[object]:
    """torch.export can't free the sizes of inputs that go to a forward's `**kwargs`, so they get names of their own."""
    forward = network.forward
    named = [one for one in inspect.signature(forward).parameters.values() if one.kind is not one.VAR_KEYWORD]
    if not (others := [name for name in keywords if name not in {one.name for one in named}]):
        return nullcontext()

    def with_names(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in others]
    with_names.__signature__ = inspect.Signature([*named, *added])  # type: ignore[attr-defined]
    return replaced(network, forward=with_names)


def _place_of(error: Exception) -> str:
    """The last line of the model's own code that ran."""
    ours = tuple(str(Path(file).parent) + os.sep for file in (torch.__file__, __file__))
    frames = [
        one for one in traceback.extract_tb(error.__traceback__) if one.line and not one.filename.startswith(ours)
    ]
    return "".join(f" It stopped at {one.filename}:{one.lineno}: {one.line}" for one in frames[-1:])


def input_shapes(program: ExportedProgram) -> dict[str, list[int | None]]:
    """The shape of each input tensor, by name. A free size is None."""
    names = set(filter(lambda name: isinstance(name, str), program.graph_signature.user_inputs))
    values = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names}
    return {
        name: [int(size) if str(size).isdigit() else None for size in value.shape]
        for name, value in values.items()
        if isinstance(value, Tensor)
    }


def write_program(program: ExportedProgram, path: Path) -> None:
    for module in filter(lambda module: isinstance(module, torch.fx.GraphModule), program.graph_module.modules()):
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # the paths and lines of the source
    program.example_inputs = None  # they may be private, and would be saved whole
    # PyTorch's own writer aborts the interpreter when a write fails.
    torch.export.save(program, saved := io.BytesIO())
    path.write_bytes(saved.getbuffer())
