"""Write a model for deployment, and check that the file computes the same."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn

from prune_kit.compat.pytorch import tree_map_only
from prune_kit.exporting.onnx import OnnxSession, blaming_onnx, write_onnx
from prune_kit.exporting.program import export_program
from prune_kit.model.copying import device_of
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.modes import full_precision
from prune_kit.model.nested import tensors_in


def write(network: nn.Module, example: Example, path: Path, dynamic_batch: bool) -> None:
    traced, shapes = Example(*example.inputs_for(network)), None
    _check_runs(network, traced, "on example_inputs.")
    if dynamic_batch:
        traced = _with_batch(traced, 2)  # torch.export takes a size of 1 for a constant
        _check_runs(network, traced, "at another batch size, so set dynamic_batch to false.")
        shapes = torch.export.ShapesCollection()
        for before, tensor in zip(*(tensors_in((call.args, call.kwargs)) for call in (example, traced))):
            if _is_batch(before, example):
                shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    try:
        with torch.autocast(device_of(network).type, enabled=False):
            program = export_program(network, traced.args, dict(traced.kwargs), shapes)
    except ValueError as error:
        hint = " If it needs a fixed batch size, set dynamic_batch to false." if dynamic_batch else ""
        raise ValueError(f"{error}{hint}") from error
    if path.suffix == ".pt2":
        for module in filter(lambda module: isinstance(module, torch.fx.GraphModule), program.graph_module.modules()):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # the paths and lines of the source
        program.example_inputs = None  # they may be private, and would be saved whole
        torch.export.save(program, path)
        return
    try:
        write_onnx(program, path)
    except ValueError as error:
        raise ValueError(f"{error} Try a .pt2 file.") from error


def check(network: nn.Module, example: Example, path: Path, dynamic_batch: bool) -> float:
    """The file's largest error, relative to the largest output. A new batch size shows that it is free."""
    call = Example(*example.inputs_for(network))
    call = _with_batch(call, 3) if dynamic_batch else call
    with full_precision(device_of(network)):
        if path.suffix == ".pt2":
            outputs = list(tensors_in(call.run(torch.export.load(path).module())))
        else:
            session = OnnxSession(None, path)
            with blaming_onnx():
                outputs = session.run(call.args, call.kwargs)
        expected = list(tensors_in(call.run(network)))
    if any(output.isnan().any() for output in expected):
        raise ValueError("The model's own output on the example holds NaN, so no file can be checked against it.")
    if [output.shape for output in outputs] != [output.shape for output in expected]:
        raise ValueError("The exported model's outputs have other shapes than the model's, so it was not written.")
    worst = torch.stack([torch.zeros(()), *map(_error, outputs, expected)]).max()
    if not worst <= _tolerance(next(network.parameters(), torch.empty(0))):
        raise ValueError(f"The exported model's output differs by {worst:.2g} (relative), so it was not written.")
    return worst.item()


def _check_runs(network: nn.Module, call: Example, where: str) -> None:
    """Or the tracer would take the blame, and log a traceback of its own."""
    try:
        call.run(network)
    except Exception as error:  # the user's forward can raise anything
        raise ValueError(f"The model does not run {where} {first_line(error)}") from error


def _is_batch(tensor: Tensor, call: Example) -> bool:
    """Not so a scalar, or a mask that all samples share."""
    main = max(tensors_in((call.args, call.kwargs)), key=Tensor.dim)
    return tensor.ndim > 0 and tensor.shape[:1] == main.shape[:1]


def _with_batch(call: Example, size: int) -> Example:
    def repeated(tensor: Tensor) -> Tensor:
        return tensor[[index % len(tensor) for index in range(size)]] if _is_batch(tensor, call) else tensor

    return Example(*tree_map_only(Tensor, repeated, (call.args, dict(call.kwargs))))


def _tolerance(weight: Tensor) -> float:
    if weight.element_size() == 2:
        return 5e-2
    return 1e-2 if weight.is_cuda else 1e-4  # a GPU's algorithms round otherwise than the CPU's


def _error(found: Tensor, wanted: Tensor) -> Tensor:
    found, wanted = found.cpu().double(), wanted.cpu().double()
    differences = torch.where(found == wanted, 0, found - wanted).abs()  # masked scores are infinite in both
    return (
        differences.max() / wanted.nan_to_num(0, 0, 0).abs().max().clamp_min(1e-12) if wanted.numel() else found.sum()
    )
