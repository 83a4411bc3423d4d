"""Writing a program as ONNX, and running the file in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prune_kit.model.errors import first_line
from prune_kit.model.nested import tensors_in


class OnnxSession:
    """Writes `program` to `path`, and opens the file on the CPU with as many threads as PyTorch uses."""

    def __init__(self, program: torch.export.ExportedProgram, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # An idle session's threads would go on spinning, on the cores that another session is timed on.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            torch.onnx.export(program, f=path, external_data=False, verbose=False)
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no base class
            cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
            raise ValueError(f"This model can't run in ONNX Runtime ({first_line(cause)}).") from error
        self._names = [slot.name for slot in self._session.get_inputs()]

    def run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
        feed = {name: tensor.cpu().numpy() for name, tensor in zip(self._names, tensors_in((args, kwargs)))}
        return [torch.from_numpy(output) for output in self._session.run(None, feed)]
