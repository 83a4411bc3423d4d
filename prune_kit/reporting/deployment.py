"""Export a model, and say what the file costs and gains."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.calibration.reading import Reader
from prune_kit.compat.extras import require
from prune_kit.exporting import files
from prune_kit.exporting.int8 import quantise
from prune_kit.exporting.onnx import OnnxSession, blaming_onnx
from prune_kit.latency.probes import wall_seconds
from prune_kit.latency.runtimes import CALLS, compare
from prune_kit.model.checks import check_model
from prune_kit.model.copying import map_tensors, scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.model.padding import Padding
from prune_kit.model.samples import rows_of, samples_in
from prune_kit.reporting.text import count
from prune_kit.storage.atomic import atomic_write
from prune_kit.storage.paths import PathLike, is_local, locate
from prune_kit.tasks.answer import Answer
from prune_kit.tasks.drift import Drift, Meter, describe_drift
from prune_kit.tasks.inference import TaskOption, check_task
from prune_kit.tasks.objective import Objective

_MOST_SAMPLES = 1024  # ranges settle long before
_BATCH = 8  # the calibrator keeps every activation of a batch
_HELD_OUT_EVERY = 4


@dataclass(frozen=True, kw_only=True)
class Exported:
    """`error` is the float file's largest, relative to the largest output. The later fields compare int8 with float."""

    path: str
    file_bytes: int
    error: float
    drift: float | None = None
    agreement: float | None = None
    float_bytes: int | None = None
    speedup: float | None = None
    _setting: str = ""
    _measured: Drift | None = None

    def __str__(self) -> str:
        wrote, matches = f"Wrote {self.path} ({count(self.file_bytes, 'B')}).", f"{self.error:.1e} (relative)"
        if self.float_bytes is None or self.speedup is None:
            return f"{wrote} Its output matches the model's to {matches}."
        drift = describe_drift(asdict(self._measured)) if self._measured else "No output can be compared."
        verdict = "" if self.speedup > 1.05 else " That is no gain here."
        return (
            f"{wrote} Against the float file, which matches the model to {matches}:\n"
            f"  Drift: {drift}\n"
            f"  Size:  {self.file_bytes / self.float_bytes:.2f}× its {count(self.float_bytes, 'B')}.\n"
            f"  Speed: {self.speedup:.2f}× as fast, {self._setting}.{verdict}"
        )


def export(
    model: nn.Module,
    example_inputs: Any,
    path: PathLike,
    *,
    int8: bool = False,
    calibration: Iterable[Any] | None = None,
    dynamic_batch: bool = True,
    task: TaskOption = None,
    example_kwargs: Mapping[str, Any] | None = None,
) -> Exported:
    """Write a .onnx or .pt2 file, and check it against `model` in eval mode. Print the result for its figures.

    With `int8`, ONNX Runtime quantises the file on `calibration`, an iterable of input batches or a DataLoader.
    """
    check_model(model)
    check_task(task)
    suffix = Path(path).suffix
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"The name of the file to write must end in .onnx or .pt2; got {path}.")
    if int8 and (suffix != ".onnx" or calibration is None):
        raise ValueError("int8 needs a .onnx file, and calibration data to find the range of each activation.")
    if suffix == ".onnx":
        require("onnx", "ONNX export")
    network, example = scratch_copy(model), Example.for_model(model, example_inputs, example_kwargs)
    if not any(tensor.numel() for tensor in tensors_in((example.args, example.kwargs))):
        raise ValueError("example_inputs holds no tensor, or only empty ones.")
    with atomic_write(path) as temporary:
        written = temporary.with_name(temporary.stem + suffix)  # a link may lead to any name
        if int8 and calibration is not None:
            result = _write_int8(network.cpu().float(), example, calibration, written, dynamic_batch, task)
        else:
            files.write(network, example, written, dynamic_batch)
            error = files.check(network, example, written, dynamic_batch)
            result = Exported(path="", file_bytes=_bytes_beside(written), error=error)
        is_split = len(list(written.parent.iterdir())) > 1
        written.replace(temporary)
    if is_split and is_local(path):
        OnnxSession(None, Path(locate(path)[1]))  # it must find its weights where it now lies
    result = replace(result, path=os.fspath(path))
    if result._measured and any(output.is_poor for output in result._measured.outputs):  # noqa: SLF001
        warnings.warn(f"int8 changes this model's outputs a lot, so score the file before use. {result}", stacklevel=2)
    return result


def _bytes_beside(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.iterdir())


def _write_int8(
    network: nn.Module, example: Example, calibration: Iterable[Any], path: Path, dynamic_batch: bool, task: TaskOption
) -> Exported:
    example = Example(*example.inputs_for(network))
    calls = [Example(*call.inputs_for(network)) for call in _pieces(calibration, example, dynamic_batch)]
    held_out = calls[1::_HELD_OUT_EVERY]
    fitted = [call for index, call in enumerate(calls) if index % _HELD_OUT_EVERY != 1]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "float.onnx")
        files.write(network, example, source, dynamic_batch)
        error, float_bytes = files.check(network, example, source, dynamic_batch), _bytes_beside(source)
        floats = OnnxSession(None, source)
        quantise(source, path, (floats.feed(call.args, call.kwargs) for call in fitted))
    integers, judged = OnnxSession(None, path), held_out or fitted
    with blaming_onnx():
        drift = _drift(network, example, task, judged, integers, floats, held_out=bool(held_out))
    timing = compare(partial(_seconds, floats, example), partial(_seconds, integers, example), lambda _: True)
    shape = "×".join(map(str, next(tensors_in((example.args, example.kwargs))).shape))
    return Exported(
        path="",
        file_bytes=_bytes_beside(path),
        error=error,
        drift=drift.relative_error if drift else None,
        agreement=drift.agreement if drift else None,
        float_bytes=float_bytes,
        speedup=timing.speedup,
        _measured=drift,
        _setting=f"from {timing.dense_seconds * 1e3:.2f} ms (CPU, threads: {torch.get_num_threads()}, input {shape})",
    )


def _pieces(calibration: Iterable[Any], example: Example, dynamic_batch: bool) -> list[Example]:
    """Small batches from throughout the data, of a shape that the file takes."""
    size = _BATCH if dynamic_batch else samples_in(example)
    inputs = example.args, example.kwargs
    calls = [
        Example(tuple(_matched(inputs, (one.args, one.kwargs))))
        for one in Reader(calibration, example).sample(4096, 2**30)
    ]
    pieces = [rows_of(call, slice(at, at + size)) for call in calls for at in range(0, samples_in(call), size)]
    pieces = [piece for piece in pieces if dynamic_batch or samples_in(piece) == size]
    if not pieces:
        raise ValueError(f"The file takes batches of {size}, and every calibration batch is smaller.")
    return pieces[:: -(-sum(map(samples_in, pieces)) // _MOST_SAMPLES)]


def _matched(example: Any, batch: Any) -> Iterator[Tensor]:
    """The batch's tensors in the file's order, which is the example's. A dict may have another order, and labels."""
    if isinstance(example, Mapping) and isinstance(batch, Mapping):
        for key, part in example.items():
            if key in batch:
                yield from _matched(part, batch[key])
            elif any(True for _ in tensors_in(part)):
                raise ValueError(f"A calibration batch has the keys {list(batch)}, and lacks the input {key!r}.")
    elif isinstance(example, list | tuple) and isinstance(batch, list | tuple):
        for pair in zip(example, batch):
            yield from _matched(*pair)
    else:
        for wanted, tensor in zip(tensors_in(example), tensors_in(batch)):
            if tensor.shape[1:] != wanted.shape[1:]:
                raise ValueError(
                    f"A calibration sample has shape {list(tensor.shape[1:])}, and the file takes only the example's "
                    f"{list(wanted.shape[1:])}."
                )
            if tensor.dtype != wanted.dtype and not (tensor.is_floating_point() and wanted.is_floating_point()):
                raise ValueError(f"A calibration batch holds {tensor.dtype}, where the example has {wanted.dtype}.")
            yield tensor


def _drift(
    network: nn.Module, example: Example, task: TaskOption, calls: list[Example], *sessions: OnnxSession, held_out: bool
) -> Drift | None:
    """Between two files, whose inputs and outputs are flat lists. The task needs them in the model's own form."""

    def filled(form: Any, tensors: Iterable[Tensor]) -> Any:
        by_id = dict(zip(map(id, tensors_in(form)), tensors))
        return map_tensors(lambda tensor: by_id.get(id(tensor), tensor), form)

    whole = [Example(*filled((example.args, dict(example.kwargs)), call.args)) for call in calls]
    objective = Objective(network, whole, task)
    meter = Meter(objective)
    for call, own in zip(calls, whole):
        form, padding = own.run(network), Padding(own, network)
        answers = [Answer(filled(form, session.run(call.args, call.kwargs)), own, padding) for session in sessions]
        meter.add(objective.read(answers[0]), objective.read(answers[1]), samples_in(call))
    return meter.drift(held_out=held_out)


def _seconds(session: OnnxSession, example: Example) -> float:
    run = partial(session.run, example.args, example.kwargs)
    run()  # the other file has had the caches
    return median(wall_seconds(run, torch.device("cpu")) for _ in range(CALLS))
