"""Writing a program as ONNX, and running the file in ONNX Runtime."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prune_kit.exporting.sizes import BATCH, LENGTH, FreeSize, inputs_of
from prune_kit.model.errors import first_line
from prune_kit.model.example import Example


@contextmanager
def blaming_onnx() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise ValueError(f"This model can't run in ONNX Runtime ({first_line(cause)}).") from error


def weights_beside(path: Path) -> Path:
    """Where the weights go if they have more than 1.5 GiB."""
    return Path(f"{path}.data")


def write_onnx(
    program: torch.export.ExportedProgram, path: Path, sizes: Sequence[FreeSize], inputs: list[str], outputs: list[str]
) -> None:
    with blaming_onnx():
        converted: Any = torch.onnx.export(program, verbose=False)
        _name_ends(converted.model.graph, inputs, outputs)
        _name_sizes(converted.model.graph, sizes)
        for graph in (converted.model.graph, *converted.model.functions.values()):
            graph.metadata_props.clear()
            for node in graph.all_nodes():
                node.metadata_props.clear()  # stack traces, with the paths and lines of the source
        converted.save(path, external_data=False)


def _values(graph: Any) -> list[Any]:
    return [*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]


def _name_ends(graph: Any, inputs: list[str], outputs: list[str]) -> None:
    """All of a graph's values share one namespace. An output may also be an input, a weight or another output."""
    from onnxscript import ir

    for value in [*graph.initializers.values(), *_values(graph)]:
        if value.name in inputs + outputs:
            value.name += "_inner"
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
    for place, name in enumerate(outputs):
        value = graph.outputs[place]
        if value.producer() is None or value in graph.outputs[:place]:
            graph.append(node := ir.Node("", "Identity", [value]))
            node.outputs[0].shape, node.outputs[0].type = value.shape, value.type
            graph.outputs[place] = node.outputs[0]
        graph.outputs[place].name = name


def _name_sizes(graph: Any, sizes: Sequence[FreeSize]) -> None:
    """ONNX Runtime takes sizes of one name for equal, so those that the trace kept apart keep different names."""
    from onnxscript import ir

    names: dict[str, str] = {}
    for size in sizes:
        for place, axis in size.axes:
            value = graph.inputs[place]
            is_first = size.kind == BATCH or (size.kind == LENGTH and LENGTH not in names.values())
            if (symbol := str(value.shape[axis])).isidentifier():
                names.setdefault(symbol, size.kind if is_first else f"{value.name}_{size.kind}_{axis}")

    def renamed(size: Any) -> Any:
        is_named = not isinstance(size, int) and size.value is not None
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value) if is_named else size

    for value, shape in [(value, value.shape) for value in _values(graph) if value.shape is not None]:
        value.shape = ir.Shape(list(map(renamed, shape)))


def copy_onnx(source: Path, target: Path) -> None:
    """A file finds its weights by their name, which is all that changes."""
    import onnx

    if not weights_beside(source).exists():
        shutil.copyfile(source, target)
        return
    model = onnx.load(source, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = weights_beside(target).name
    target.write_bytes(model.SerializeToString())
    shutil.copyfile(weights_beside(source), weights_beside(target))


class OnnxSession:
    """Opens `path` on the CPU, by default with as many threads as PyTorch uses."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or torch.get_num_threads()
        # An idle session's threads would go on spinning, on the cores that another session is timed on.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with blaming_onnx():
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._names = [slot.name for slot in self._session.get_inputs()]

    def run_fed(self, feed: Mapping[str, Any]) -> list[Any]:
        return self._session.run(None, feed)

    def run(self, call: Example) -> list[Tensor]:
        """`call` has the form of the example that the file was traced on."""
        with blaming_onnx():
            return [torch.from_numpy(output) for output in self.run_fed(feed(self._names, call))]


def feed(names: Iterable[str], call: Example) -> dict[str, Any]:
    return {name: tensor.detach().cpu().numpy() for name, tensor in zip(names, inputs_of(call))}
