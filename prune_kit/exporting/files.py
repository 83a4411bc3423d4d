"""Writing a model for deployment, with as many of the sizes that were asked for left free as the trace allows."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.exporting.fidelity import Run, check
from prune_kit.exporting.onnx import OnnxSession, weights_beside, write_onnx
from prune_kit.exporting.outputs import Outputs, OutputsOption
from prune_kit.exporting.program import export_program, input_shapes, write_program
from prune_kit.exporting.sizes import BATCH, FreeSize, free_sizes, inputs_of, trial_calls
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.model.samples import mapped
from prune_kit.tasks.answer import named_outputs
from prune_kit.tasks.inference import TaskOption


@dataclass(frozen=True)
class ModelFile:
    """It is called as `example` is. `shapes` has None for a free size, and `error` is the check's, if there was one."""

    path: Path
    example: Example
    outputs: Outputs
    shapes: dict[str, list[int | None]]
    sizes: Sequence[FreeSize]
    error: float = torch.nan

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in (self.path, weights_beside(self.path)) if path.exists())

    @property
    def output_names(self) -> list[str]:
        """In ONNX, an output can't have the name of an input."""
        taken = self.shapes if self.path.suffix == ".onnx" else ()
        return [f"{name}_output" if name in taken else name for name in self.outputs.names.values()]

    def conformed(self, call: Example) -> Example:
        """`call` in the example's form, and on its device. A dict may have had another order, and labels."""
        given = list(_matched((self.example.args, self.example.kwargs), (call.args, call.kwargs)))
        if len(given) != len(self.shapes):
            raise ValueError(f"A batch has {len(given)} input tensors, and the file takes {list(self.shapes)}.")
        by_id = {}
        for (name, shape), wanted, tensor in zip(self.shapes.items(), inputs_of(self.example), given):
            if tensor.ndim != len(shape) or any(size not in (None, own) for size, own in zip(shape, tensor.shape)):
                raise ValueError(
                    f"A batch's {name!r} has shape {list(tensor.shape)}, and the file takes {describe_shape(shape)}. "
                    "dynamic=True frees every size that the model allows."
                )
            if tensor.dtype != wanted.dtype and not (tensor.is_floating_point() and wanted.is_floating_point()):
                raise ValueError(f"A batch's {name!r} holds {tensor.dtype}, where the example has {wanted.dtype}.")
            by_id[id(wanted)] = tensor.to(wanted)
        return mapped(self.example, lambda tensor: by_id[id(tensor)])


def describe_shape(shape: Sequence[int | None]) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in shape)}]"


def write_checked(
    network: nn.Module,
    example: Example,
    path: Path,
    *,
    dynamic: bool | None = None,
    dynamic_batch: bool = True,
    outputs: OutputsOption = None,
    task: TaskOption = None,
) -> ModelFile:
    """`network` must be a scratch copy. The file is checked against it, on other sizes than it was traced on."""
    example = Example(*example.inputs_for(network))
    try:  # or the tracer would take the blame, and log a traceback of its own
        output = example.run(network)
    except Exception as error:  # the user's forward can raise anything
        raise ValueError(f"The model does not run on example_inputs. {first_line(error)}") from error
    picked = Outputs(output, outputs)

    def attempt(sizes: Sequence[FreeSize]) -> ModelFile:
        file = write(network, example, path, sizes, picked)
        return replace(
            file, error=check(_runner(file, network), network, trial_calls(example, file.sizes), picked, task)
        )

    wanted = free_sizes(network, example, dynamic, dynamic_batch)
    batch, cause = [size for size in wanted if size.kind == BATCH], "The trace depends on them."
    # Fewer free sizes show whether those are the cause of a failure.
    for sizes in [wanted, batch][: 1 + (wanted != batch)]:
        try:
            file = attempt(sizes)
            break
        except ValueError as error:
            if not sizes:
                raise
            cause = str(error)
    else:
        attempt([])
        raise ValueError(f"This model exports only with a fixed batch size, so set dynamic_batch to false. {cause}")
    if fixed := [size for size in wanted if size not in file.sizes]:
        names = list(file.shapes)
        axes = ", ".join(f"axis {axis} of {names[place]!r}" for size in fixed for place, axis in size.axes)
        warnings.warn(
            f"The model runs on other sizes, but the file keeps the example's in {axes}. {cause}", stacklevel=3
        )
    return file


def write(network: nn.Module, example: Example, path: Path, sizes: Sequence[FreeSize], outputs: Outputs) -> ModelFile:
    """Write the file without checking it. The result lists those of `sizes` that the trace left free."""
    weights_beside(path).unlink(missing_ok=True)  # an earlier attempt's
    program = export_program(network, example, sizes, outputs.for_program if path.suffix == ".pt2" else outputs.tensors)
    shapes = input_shapes(program)
    in_order = list(shapes.values())
    free = [size for size in sizes if all(in_order[place][axis] is None for place, axis in size.axes)]
    file = ModelFile(path, example, outputs, shapes, free)
    if path.suffix == ".pt2":
        write_program(program, path)
        return file
    try:
        write_onnx(program, path, sizes, list(shapes), file.output_names)
    except ValueError as error:
        raise ValueError(f"{error} Try a .pt2 file.") from error
    return file


def _runner(file: ModelFile, network: nn.Module) -> Run:
    if file.path.suffix != ".pt2":
        return OnnxSession(file.path).run
    module = torch.export.load(file.path).module()

    def run(call: Example) -> list[Tensor]:
        args, kwargs = call.inputs_for(network)
        try:
            with torch.no_grad():
                return list(named_outputs(module(*args, **kwargs)).values())
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"The exported program does not run ({first_line(error)}).") from error

    return run


def _matched(example: Any, batch: Any) -> Iterator[Tensor]:
    """The batch's tensors in the file's order, which is the example's."""
    if isinstance(example, Mapping) and isinstance(batch, Mapping):
        for key, part in example.items():
            if key in batch:
                yield from _matched(part, batch[key])
            elif any(True for _ in tensors_in(part)):
                raise ValueError(f"A batch has the keys {list(batch)}, and lacks the input {key!r}.")
    elif isinstance(example, list | tuple) and isinstance(batch, list | tuple):
        for pair in zip(example, batch):
            yield from _matched(*pair)
    else:
        yield from (tensor for _, tensor in zip(tensors_in(example), tensors_in(batch)))
