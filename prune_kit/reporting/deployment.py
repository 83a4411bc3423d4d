"""Export a model, and say what the file costs and gains."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from prune_kit.calibration.reading import Reader
from prune_kit.compat.extras import require
from prune_kit.exporting.fidelity import drift_of, objective_for
from prune_kit.exporting.files import ModelFile, describe_shape, write_checked
from prune_kit.exporting.onnx import OnnxSession, weights_beside
from prune_kit.exporting.outputs import OutputsOption
from prune_kit.exporting.sizes import BATCH, inputs_of
from prune_kit.model.checks import check_model
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.samples import pieces, samples_in
from prune_kit.reporting.text import count
from prune_kit.runtimes.onnx_runtime import GAIN, OnnxRuntime
from prune_kit.runtimes.runtime import Runtime
from prune_kit.runtimes.timing import compare
from prune_kit.storage.atomic import atomic_write
from prune_kit.storage.paths import PathLike, is_local, locate
from prune_kit.tasks.drift import Drift, describe_drift
from prune_kit.tasks.inference import TaskOption, check_task

_MOST_SAMPLES = 1024  # activation ranges converge with far fewer
_BATCH = 8  # the calibrator keeps every activation of a batch
_HELD_OUT_EVERY = 4


@dataclass(frozen=True, kw_only=True)
class Exported:
    """Describes an exported file.

    `error` is the float file's largest error, relative to the largest output. The fields after it compare int8 with
    float. `inputs` has each input's shape, with None for a free size. `quantisation` is "dynamic" or "static".
    """

    path: str
    file_bytes: int
    inputs: dict[str, list[int | None]]
    outputs: list[str]
    error: float
    quantisation: str | None = None
    drift: float | None = None
    agreement: float | None = None
    float_bytes: int | None = None
    speedup: float | None = None
    _setting: str = ""
    _measured: Drift | None = None

    @classmethod
    def of(cls, file: ModelFile, path: PathLike, **fields: Any) -> Exported:
        names, size = file.output_names, file.bytes
        return cls(path=os.fspath(path), file_bytes=size, inputs=file.shapes, outputs=names, error=file.error, **fields)

    def __str__(self) -> str:
        inputs = ", ".join(f"{name} {describe_shape(shape)}" for name, shape in self.inputs.items())
        method = f", with {self.quantisation} int8" if self.quantisation else ""
        wrote = f"Wrote {self.path} ({count(self.file_bytes, 'B')}{method})."
        signature, matches = f"It takes {inputs}, and gives {', '.join(self.outputs)}.", f"{self.error:.1e} (relative)"
        if self.float_bytes is None or self.speedup is None:
            whose = "The float file's" if self.quantisation else "Its"
            return f"{wrote} {whose} output matches the model's to {matches}.\n{signature}"
        drift = describe_drift(asdict(self._measured)) if self._measured else "No output can be compared."
        verdict = "" if self.speedup > GAIN else " int8 is no faster on this CPU."
        return (
            f"{wrote} Against the float file, which matches the model to {matches}:\n"
            f"  Drift: {drift}\n"
            f"  Size:  {self.file_bytes / self.float_bytes:.2f}× its {count(self.float_bytes, 'B')}.\n"
            f"  Speed: {self.speedup:.2f}× as fast, {self._setting}.{verdict}\n{signature}"
        )


def export(
    model: nn.Module,
    example_inputs: Any,
    path: PathLike,
    *,
    int8: bool = False,
    calibration: Iterable[Any] | None = None,
    dynamic: bool | None = None,
    dynamic_batch: bool = True,
    outputs: OutputsOption = None,
    task: TaskOption = None,
    example_kwargs: Mapping[str, Any] | None = None,
) -> Exported:
    """Write a .onnx or .pt2 file, and check it against the model in eval mode.

    Args:
        model: The model, pruned or not. It is left alone.
        example_inputs: One input of the forward: a tensor, a tuple of arguments or a dict.
        path: A name that ends in .onnx or .pt2.
        int8: Quantise the ONNX file, dynamically or statically, whichever measures better.
        calibration: Input batches or a DataLoader, for `int8`.
        dynamic: By default the batch and a text's length are free. True frees every size that the model allows, and
            False none.
        dynamic_batch: False keeps the example's batch size, and without `dynamic`, all its sizes.
        outputs: The names of the outputs to keep, or a dict that also gives each a new name.
        task: What the outputs mean, if the inferred task is wrong.
        example_kwargs: Further keyword arguments of the forward.

    Returns:
        The file's `inputs`, `outputs`, size and error, and with `int8` its drift and speed-up. Print it to read them.

    Raises:
        ValueError: If the model can't be exported, or the file computes something else. Nothing is written then.
        OSError: If the file can't be written.

    Example:
        >>> import prune_kit, torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
        >>> exported = prune_kit.export(model, torch.randn(2, 8), "model.pt2")
        >>> torch.export.load(exported.path).module()(torch.randn(5, 8)).shape
        torch.Size([5, 4])
    """
    check_model(model)
    check_task(task)
    if not isinstance(dynamic, bool | None):
        raise TypeError(f"dynamic must be True, False or None; got {dynamic!r}.")
    suffix = checked_suffix(path)
    if int8 and (suffix != ".onnx" or calibration is None):
        raise ValueError("int8 needs a .onnx file, and calibration data to find the range of each activation.")
    if suffix == ".onnx":
        require("onnx", "ONNX export")
    example = Example.for_model(model, example_inputs, example_kwargs)
    if not any(tensor.numel() for tensor in inputs_of(example)):
        raise ValueError("example_inputs holds no tensor, or only empty ones.")
    write = partial(write_checked, dynamic=dynamic, dynamic_batch=dynamic_batch, outputs=outputs, task=task)
    with atomic_write(path) as temporary:
        # A symbolic link may point to a name with another suffix.
        written = temporary.with_name(temporary.stem + suffix)
        if int8 and calibration is not None:
            backend = OnnxRuntime(Runtime("onnxruntime", int8=True), model)
            with backend.running(), tempfile.TemporaryDirectory() as folder:
                network = backend.placed(model)
                source = write(network, example, Path(folder, "float.onnx"))
                result = _write_int8(backend, network, source, Reader(calibration, example), written, task)
        else:
            result = Exported.of(write(scratch_copy(model), example, written), path)
        is_split = weights_beside(written).exists()
        written.replace(temporary)
    if is_split and is_local(path):
        OnnxSession(Path(locate(path)[1]))  # check that the file finds its weights at the final path
    result = replace(result, path=os.fspath(path))
    if result._measured and any(output.is_poor for output in result._measured.outputs):  # noqa: SLF001
        warnings.warn(f"int8 changes this model's outputs a lot, so score the file before use. {result}", stacklevel=2)
    return result


def checked_suffix(path: PathLike) -> str:
    if (suffix := Path(path).suffix) not in (".onnx", ".pt2"):
        raise ValueError(f"The name of the file to write must end in .onnx or .pt2; got {path}.")
    return suffix


def _write_int8(
    backend: OnnxRuntime, network: nn.Module, source: ModelFile, reader: Reader, path: Path, task: TaskOption
) -> Exported:
    calls = batches_for(source, reader.sample(4096, 2**30))
    calls = calls[:: -(-sum(map(samples_in, calls)) // _MOST_SAMPLES)]
    held_out = calls[1::_HELD_OUT_EVERY]
    fitted = [call for index, call in enumerate(calls) if index % _HELD_OUT_EVERY != 1]
    judge = partial(
        drift_of,
        network=network,
        calls=held_out or fitted,
        outputs=source.outputs,
        objective=objective_for(network, held_out or fitted, source.outputs, task),
        held_out=bool(held_out),
    )
    file = backend.quantised(source, path, fitted, judge)
    drift = judge(backend.session(file).run)
    timing = compare(backend.file_clock(source), backend.file_clock(file), lambda _: True)
    before = 1e3 * timing.dense_seconds
    return Exported.of(
        file,
        path,
        quantisation=backend.method,
        drift=drift.relative_error if drift else None,
        agreement=drift.agreement if drift else None,
        float_bytes=source.bytes,
        speedup=timing.speedup,
        _measured=drift,
        _setting=f"from {before:.2f} ms to {before / timing.speedup:.2f} ms ({backend.describe(file.example)})",
    )


def batches_for(file: ModelFile, calls: Sequence[Example]) -> list[Example]:
    """The same samples in small batches, of a size and a form that the file takes."""
    is_free = any(size.kind == BATCH for size in file.sizes)
    size = _BATCH if is_free else samples_in(file.example)
    found = [piece for call in calls for piece in pieces(call, size) if is_free or samples_in(piece) == size]
    if not found:
        raise ValueError(f"The file takes batches of {size}, and every calibration batch is smaller.")
    return list(map(file.conformed, found))
