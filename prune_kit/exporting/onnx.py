"""Writing a program as ONNX, and running the file in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prune_kit.model.errors import first_line
from prune_kit.model.nested import tensors_in


@contextmanager
def blaming_onnx() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise ValueError(f"This model can't run in ONNX Runtime ({first_line(cause)}).") from error


def write_onnx(program: torch.export.ExportedProgram, path: Path) -> None:
    """Weights of more than 1.5 GiB go into a second file, which is `path` with ".data" added."""
    with blaming_onnx():
        converted: Any = torch.onnx.export(program, verbose=False)
        for graph in (converted.model.graph, *converted.model.functions.values()):
            graph.metadata_props.clear()
            for node in graph.all_nodes():
                node.metadata_props.clear()  # stack traces, with the paths and lines of the source
        converted.save(path, external_data=False)


class OnnxSession:
    """Opens `path` on the CPU, with as many threads as PyTorch uses. A `program` is written there first."""

    def __init__(self, program: torch.export.ExportedProgram | None, path: Path) -> None:
        import onnxruntime

        if program is not None:
            write_onnx(program, path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # An idle session's threads would go on spinning, on the cores that another session is timed on.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with blaming_onnx():
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._names = [slot.name for slot in self._session.get_inputs()]

    def feed(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: tensor.cpu().numpy() for name, tensor in zip(self._names, tensors_in((args, kwargs)))}

    def run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
        return [torch.from_numpy(output) for output in self._session.run(None, self.feed(args, kwargs))]
