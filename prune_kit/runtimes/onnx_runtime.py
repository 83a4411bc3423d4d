"""An ONNX file on ONNX Runtime's CPU provider, in float32 or in int8."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from prune_kit.compat.extras import require
from prune_kit.exporting.fidelity import Run
from prune_kit.exporting.files import ModelFile, write
from prune_kit.exporting.int8 import methods_for, quantise
from prune_kit.exporting.onnx import OnnxSession, blaming_onnx, copy_onnx, feed
from prune_kit.exporting.outputs import Outputs
from prune_kit.exporting.sizes import free_sizes
from prune_kit.model.example import Example
from prune_kit.runtimes.backend import Backend
from prune_kit.runtimes.timing import Clock, clock_of, compare
from prune_kit.tasks.drift import Drift

if TYPE_CHECKING:
    from prune_kit.runtimes.runtime import Runtime

GAIN = 1.05  # a smaller speed-up may be noise
METRIC_FOR_TWICE_THE_SPEED = 0.05  # what the faster way to quantise may lose, beyond what the more exact one does


class OnnxRuntime(Backend):
    """`method` is the way to quantise. It is chosen on the first model, and then serves all its cuts."""

    title, stance, has_int8, fuses, builds_slowly = "ONNX Runtime", "default", True, True, True

    def __init__(self, runtime: Runtime, model: nn.Module) -> None:
        require("onnx", "runtime='onnxruntime'")
        super().__init__(runtime, model)
        self.device, self.dtype = torch.device("cpu"), torch.float32
        self.method: str | None = None
        self._dynamic: bool | None = None

    @classmethod
    def check(cls, runtime: Runtime) -> None:
        if runtime.device not in (None, "cpu") or runtime.dtype not in (None, "float32"):
            raise ValueError("The runtime 'onnxruntime' runs on the CPU, in float32 or with int8=True.")

    def build(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
        """The file is as `export` would write it. For its time, it does not matter what it is quantised on."""
        example = Example(args, kwargs)
        with tempfile.TemporaryDirectory() as folder:
            file = self._written(module, example, Path(folder, "float.onnx"))
            if self.runtime.int8:
                file = self.quantised(file, Path(folder, "int8.onnx"), [example], lambda _: None)
            return self._call(file)

    def _written(self, module: nn.Module, example: Example, path: Path) -> ModelFile:
        outputs = Outputs(example.run(module))
        try:
            return write(module, example, path, free_sizes(module, example, self._dynamic, True), outputs)
        except ValueError as error:
            if self._dynamic is False:
                raise ValueError(f"runtime='onnxruntime' needs a model that exports to ONNX. {error}") from error
        self._dynamic = False
        return self._written(module, example, path)

    def session(self, file: ModelFile) -> OnnxSession:
        return OnnxSession(file.path, self.runtime.threads)

    def file_clock(self, file: ModelFile) -> Clock:
        """A function that times the file on its own example."""
        with blaming_onnx():
            return clock_of(self._call(file), self.device)

    def _call(self, file: ModelFile) -> Callable[[], object]:
        return partial(self.session(file).run_fed, feed(file.shapes, file.example))

    def quantised(
        self, source: ModelFile, path: Path, calls: Sequence[Example], judge: Callable[[Run], Drift | None]
    ) -> ModelFile:
        """Write the int8 file to `path`. `calls` give the activations' ranges, and `judge` says what a file loses."""

        def written(method: str, target: Path) -> ModelFile:
            quantise(source.path, target, method, (feed(source.shapes, call) for call in calls))
            return replace(source, path=target)

        if len(methods := [self.method] if self.method else methods_for(source.path)) == 1:
            self.method = methods[0]
            return written(self.method, path)
        with tempfile.TemporaryDirectory() as folder:
            files = {method: written(method, Path(folder, f"{method}.onnx")) for method in methods}
            self.method = self._better(files, judge)
            copy_onnx(files[self.method].path, path)
        return replace(source, path=path)

    def _better(self, files: dict[str, ModelFile], judge: Callable[[Run], Drift | None]) -> str:
        """The more exact of two, unless the other is faster by enough to pay for what it loses."""
        drifts = {method: drift for method, file in files.items() if (drift := judge(self.session(file).run))}
        exact, other = sorted(files, key=lambda method: drifts[method].loss if method in drifts else 0)
        lost = drifts[exact].worst.value - drifts[other].worst.value if len(drifts) == 2 else 0
        gain = compare(self.file_clock(files[exact]), self.file_clock(files[other]), lambda _: False).speedup
        return other if gain > GAIN and lost <= METRIC_FOR_TWICE_THE_SPEED * (gain - 1) else exact
