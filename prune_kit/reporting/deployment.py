"""Export a model, and say what the file costs and gains."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from prune_kit.compat.extras import require
from prune_kit.exporting import files
from prune_kit.exporting.int8 import quantise
from prune_kit.exporting.onnx import OnnxSession, blaming_onnx
from prune_kit.latency.probes import wall_seconds
from prune_kit.latency.runtimes import CALLS, compare
from prune_kit.model.checks import check_model
from prune_kit.model.copying import scratch_copy
from prune_kit.model.example import Example
from prune_kit.model.nested import tensors_in
from prune_kit.planning.advice import LOW_AGREEMENT
from prune_kit.recovery.batches import rows_of
from prune_kit.recovery.drift import finite_parts, is_scores, squared_error
from prune_kit.recovery.reading import read_calls, samples_in
from prune_kit.reporting.text import count
from prune_kit.storage.atomic import atomic_write
from prune_kit.storage.paths import PathLike, is_local, locate

_MOST_SAMPLES = 1024  # ranges settle long before
_BATCH = 8  # the calibrator keeps every activation of a batch
_HELD_OUT_EVERY = 4
_LARGE_DRIFT = 0.5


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
    _samples: str = ""

    def __str__(self) -> str:
        wrote, matches = f"Wrote {self.path} ({count(self.file_bytes, 'B')}).", f"{self.error:.1e} (relative)"
        if self.float_bytes is None or self.speedup is None:
            return f"{wrote} Its output matches the model's to {matches}."
        top = "" if self.agreement is None else f", and {self.agreement:.1%} keep their top class"
        verdict = "" if self.speedup > 1.05 else " That is no gain here."
        return (
            f"{wrote} Against the float file, which matches the model to {matches}:\n"
            f"  Drift: on {self._samples}, the outputs differ by {self.drift:.1%} of their spread{top}.\n"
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
    example_kwargs: Mapping[str, Any] | None = None,
) -> Exported:
    """Write a .onnx or .pt2 file, and check it against `model` in eval mode. Print the result for its figures.

    With `int8`, ONNX Runtime quantises the file on `calibration`, an iterable of input batches or a DataLoader.
    """
    check_model(model)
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
            result = _write_int8(network.cpu().float(), example, calibration, written, dynamic_batch)
        else:
            files.write(network, example, written, dynamic_batch)
            error = files.check(network, example, written, dynamic_batch)
            result = Exported(path="", file_bytes=_bytes_beside(written), error=error)
        is_split = len(list(written.parent.iterdir())) > 1
        written.replace(temporary)
    if is_split and is_local(path):
        OnnxSession(None, Path(locate(path)[1]))  # it must find its weights where it now lies
    result = replace(result, path=os.fspath(path))
    if not (result.drift or 0) <= _LARGE_DRIFT or (result.agreement is not None and result.agreement < LOW_AGREEMENT):
        warnings.warn(f"int8 changes this model's outputs a lot, so score the file before use. {result}", stacklevel=2)
    return result


def _bytes_beside(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.iterdir())


def _write_int8(
    network: nn.Module, example: Example, calibration: Iterable[Any], path: Path, dynamic_batch: bool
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
        ours, wanted = (_outputs(session, judged) for session in (integers, floats))
    pairs = [(one, other) for one, other in zip(ours, wanted) if one.shape == other.shape]
    errors = torch.tensor([squared_error(*finite_parts(*pair)) for pair in pairs])
    same_top = [
        (one.argmax(1) == other.argmax(1)).float().mean().item() for one, other in pairs[:1] if is_scores(other)
    ]
    timing = compare(partial(_seconds, floats, example), partial(_seconds, integers, example), lambda _: True)
    shape = "×".join(map(str, next(tensors_in((example.args, example.kwargs))).shape))
    return Exported(
        path="",
        file_bytes=_bytes_beside(path),
        error=error,
        drift=errors.mean().sqrt().item(),
        agreement=next(iter(same_top), None),
        float_bytes=float_bytes,
        speedup=timing.speedup,
        _samples=f"{sum(map(samples_in, judged))} {'held-out' if held_out else 'calibration'} samples",
        _setting=f"from {timing.dense_seconds * 1e3:.2f} ms (CPU, threads: {torch.get_num_threads()}, input {shape})",
    )


def _pieces(calibration: Iterable[Any], example: Example, dynamic_batch: bool) -> list[Example]:
    """Small batches from throughout the data, of a shape that the file takes."""
    size = _BATCH if dynamic_batch else samples_in(example)
    inputs = example.args, example.kwargs
    calls = [Example(tuple(_matched(inputs, (one.args, one.kwargs)))) for one in read_calls(calibration, example)]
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


def _outputs(session: OnnxSession, calls: list[Example]) -> list[Tensor]:
    outputs = zip(*(session.run(call.args, call.kwargs) for call in calls))
    return [torch.cat(torch.atleast_1d(parts)) for parts in outputs]


def _seconds(session: OnnxSession, example: Example) -> float:
    run = partial(session.run, example.args, example.kwargs)
    run()  # the other file has had the caches
    return median(wall_seconds(run, torch.device("cpu")) for _ in range(CALLS))
