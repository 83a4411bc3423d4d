"""Write a model for deployment, and check that the file computes the same."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from prune_kit.compat.extras import require
from prune_kit.compat.pytorch import tree_map_only
from prune_kit.exporting.onnx import OnnxSession
from prune_kit.exporting.program import export_program
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.storage.atomic import atomic_write


def write(network: nn.Module, example: Example, path: Path, dynamic_batch: bool) -> float:
    """Return the file's largest error, relative to the largest output."""
    if path.suffix == ".onnx":
        require("onnx", "ONNX export")
    traced = check = example.inputs_for(network)
    shapes = None
    if dynamic_batch:
        # torch.export takes a size of 1 for a constant. Checking at another size proves that the batch is free.
        traced, check = (tree_map_only(Tensor, partial(_with_batch, size=size), check) for size in (2, 3))
        shapes = torch.export.ShapesCollection()
        for tensor in tensors_in(traced):
            shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    try:
        program = export_program(network, *traced, shapes)
    except ValueError as error:
        hint = " If it needs a fixed batch size, pass --dynamic_batch false." if dynamic_batch else ""
        raise ValueError(f"{error}{hint}") from error
    with atomic_write(path) as temporary:
        outputs = (_through_onnx if path.suffix == ".onnx" else _through_pt2)(program, temporary, Example(*check))
        expected = tensors_in(Example(*check).run(network))
        worst = torch.stack([_error(found, wanted) for found, wanted in zip(outputs, expected, strict=True)]).max()
        if not worst <= _tolerance(next(network.parameters())):
            raise ValueError(f"The exported model's output differs by {worst:.2g} (relative), so it was not written.")
    return worst.item()


def _with_batch(tensor: Tensor, size: int) -> Tensor:
    return tensor[[index % len(tensor) for index in range(size)]]


def _tolerance(weight: Tensor) -> float:
    if weight.element_size() == 2:
        return 5e-2
    return 1e-2 if weight.is_cuda else 1e-4  # GPUs compute float32 convolutions in TF32


def _through_onnx(program: torch.export.ExportedProgram, path: Path, check: Example) -> list[Tensor]:
    try:
        return OnnxSession(program, path).run(check.args, check.kwargs)
    except ValueError as error:
        raise ValueError(f"{error} Try a .pt2 file.") from error


def _through_pt2(program: torch.export.ExportedProgram, path: Path, check: Example) -> list[Tensor]:
    torch.export.save(program, path)
    return list(tensors_in(check.run(torch.export.load(path).module())))


def _error(found: Tensor, wanted: Tensor) -> Tensor:
    found, wanted = found.cpu().double(), wanted.cpu().double()
    return (found - wanted).abs().max() / wanted.abs().max().clamp_min(1e-12)
