"""Write a model for deployment, and check that the file computes the same."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from prune_kit.equivalence import first_line
from prune_kit.example import Example
from prune_kit.extras import require
from prune_kit.files import atomic_write
from prune_kit.graph.call import tensors_in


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
        program = torch.export.export(network, *traced, dynamic_shapes=shapes)
    except Exception as error:  # the user's forward can raise anything
        hint = " If it needs a fixed batch size, pass --dynamic_batch false." if dynamic_batch else ""
        raise ValueError(f"torch.export can't trace this model ({first_line(error)}).{hint}") from error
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
    import onnxruntime

    try:
        torch.onnx.export(program, f=path, external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise ValueError(f"This model can't run in ONNX Runtime ({first_line(error)}). Try a .pt2 file.") from error
    inputs = zip(session.get_inputs(), tensors_in((check.args, check.kwargs)))
    return [torch.from_numpy(out) for out in session.run(None, {slot.name: x.cpu().numpy() for slot, x in inputs})]


def _through_pt2(program: torch.export.ExportedProgram, path: Path, check: Example) -> list[Tensor]:
    torch.export.save(program, path)
    return list(tensors_in(check.run(torch.export.load(path).module())))


def _error(found: Tensor, wanted: Tensor) -> Tensor:
    found, wanted = found.cpu().double(), wanted.cpu().double()
    return (found - wanted).abs().max() / wanted.abs().max().clamp_min(1e-12)
