"""Under ONNX Runtime, each model of a search is exported once. That file is timed, scored and handed over."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from prune_kit.calibration.batches import Batches
from prune_kit.calibration.budget import REPORT, Allowance
from prune_kit.compat.pytorch import post_hooks, pre_hooks
from prune_kit.exporting.fidelity import Run, drift_of
from prune_kit.exporting.files import ModelFile, write_checked
from prune_kit.exporting.onnx import copy_onnx, weights_beside
from prune_kit.model.copying import plain_copy
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.model.padding import parameter_names
from prune_kit.reporting.deployment import Exported, batches_for
from prune_kit.runtimes.backend import Backend
from prune_kit.runtimes.eager import Eager
from prune_kit.runtimes.onnx_runtime import OnnxRuntime
from prune_kit.runtimes.runtime import Runtime
from prune_kit.runtimes.timing import compare
from prune_kit.storage.atomic import atomic_write
from prune_kit.storage.paths import PathLike
from prune_kit.tasks.drift import Drift
from prune_kit.tasks.inference import TaskOption

RANGES = Allowance(0.03, 64, 1024)  # the samples that show static quantisation each activation's range


class _RoughEager(Eager):
    is_rough, waits_for_host = True, False


class _StandIn(Runtime):
    @property
    def kind(self) -> type[Backend]:
        return _RoughEager


def stand_in(runtime: Runtime) -> Runtime:
    """What the planner times in the place of the files. An export takes as long as a hundred forwards."""
    return _StandIn("eager", device="cpu", dtype="float32", batch_size=runtime.batch_size, threads=runtime.threads)


class _Folder:
    """A temporary folder that lasts as long as a file in it is referenced."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="prune_kit-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass(frozen=True)
class Kept:
    """A file that waits to be chosen."""

    exported: Exported
    folder: _Folder
    serve: Callable[[nn.Module], nn.Module]
    """Gives a copy of the file's model whose forward runs the file."""

    def copy_to(self, path: PathLike) -> Exported:
        with atomic_write(path) as temporary:
            copy_onnx(Path(self.exported.path), temporary)
        return replace(self.exported, path=str(path))


@dataclass(frozen=True)
class Timed:
    """A file and its measured `speedup` over the dense float file."""

    file: ModelFile
    kept: Kept
    speedup: float


class Files:
    def __init__(
        self, runtime: Runtime, model: nn.Module, example: Example, batches: Batches, task: TaskOption
    ) -> None:
        self._backend, self._batches, self._task = OnnxRuntime(runtime, model), batches, task
        self._example, self.int8 = self._backend.sized(example), runtime.int8
        self.setting = self._backend.describe(self._example)
        with self._backend.running():
            file = self._dense_file(model, (folder := _Folder()).path / "model.onnx")
            self._dense_clock = self._backend.file_clock(file)
        self.dense = Timed(file, self._kept(file, folder), 1.0)

    def _dense_file(self, model: nn.Module, path: Path) -> ModelFile:
        """With the free sizes of `export`'s default, or more if int8 meets others in the data, or else none."""
        self._dynamic: bool | None = None
        try:
            file = self._written(model, path)
        except ValueError:
            self._dynamic = False
            return self._written(model, path)
        try:
            if self.int8:
                batches_for(file, self._batches.fitted + self._batches.held_out)
        except ValueError:
            self._dynamic = True
            return self._written(model, path)
        return file

    def _written(self, model: nn.Module, path: Path) -> ModelFile:
        return write_checked(self._backend.placed(model), self._example, path, dynamic=self._dynamic, task=self._task)

    def timed(self, model: nn.Module | None) -> Timed:
        """None stands for the dense model, whose float file is there already."""
        backend, folder = self._backend, _Folder()
        with backend.running():
            file = source = self.dense.file if model is None else self._written(model, folder.path / "model.onnx")
            if self.int8:
                some = self._batches.some(self._batches.fitted, self._batches.budget.samples(RANGES))
                judge = partial(self._drift, file=source)
                file = backend.quantised(source, folder.path / "int8.onnx", batches_for(source, some), judge)
                for path in (source.path, weights_beside(source.path)) if model is not None else ():
                    path.unlink(missing_ok=True)
            speedup = compare(self._dense_clock, backend.file_clock(file), lambda _: True).speedup
        return Timed(file, self._kept(file, folder), speedup)

    def _kept(self, file: ModelFile, folder: _Folder) -> Kept:
        exported = Exported.of(file, file.path, quantisation=self._backend.method)
        return Kept(exported, folder, partial(_served, self._backend, file))

    def drift(self, file: ModelFile) -> Drift | None:
        """How far the file's outputs lie from the dense model's, on the held-out samples."""
        with self._backend.running():
            return self._drift(self._backend.session(file).run, file)

    def _drift(self, run: Run, file: ModelFile) -> Drift | None:
        batches = self._batches
        calls = batches_for(file, batches.some(batches.judging, batches.budget.samples(REPORT)))
        return drift_of(run, batches.reference, calls, file.outputs, batches.objective, held_out=bool(batches.held_out))

    def evaluated(self, evaluate: Callable[[nn.Module], Any], model: nn.Module, file: ModelFile) -> Any:
        """`evaluate` gets a copy of the model whose forward runs the file."""
        served: Any = _served(self._backend, file, model)
        answer = evaluate(served)
        if not served.forward.calls:
            raise ValueError(
                "evaluate never called the model's forward, so it did not score the int8 file. "
                "Give search the network that evaluate calls."
            )
        return answer


def _served(backend: OnnxRuntime, file: ModelFile, model: nn.Module) -> nn.Module:
    served = plain_copy(model)
    served.forward = _FileForward(backend.session(file).run, file, model)
    pre_hooks(served).clear()  # the file holds what they do, such as a resize
    post_hooks(served).clear()
    return served


class _FileForward:
    def __init__(self, run: Run, file: ModelFile, model: nn.Module) -> None:
        self._run, self._file, self._parameters = run, file, parameter_names(model)
        self.calls = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> _FileForward:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        example, self.calls = self._file.example, self.calls + 1
        if len(args) != len(example.args):  # by position where the example is by name, or the reverse
            kwargs = dict(zip(self._parameters, args)) | kwargs
            args = tuple(kwargs.pop(name) for name in self._parameters[: len(example.args)] if name in kwargs)
        if extra := [name for name in kwargs if name not in example.kwargs and list(tensors_in(kwargs[name]))]:
            raise TypeError(f"evaluate passes {extra[0]!r}, and the int8 file takes only {list(self._file.shapes)}.")
        outputs = self._run(self._file.conformed(Example(args, kwargs)))
        device = next(tensors_in((args, kwargs))).device
        return self._file.outputs.restored([output.to(device) for output in outputs])
