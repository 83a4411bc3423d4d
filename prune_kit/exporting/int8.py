"""ONNX Runtime's static quantisation."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from prune_kit.exporting.onnx import blaming_onnx

_WEIGHTED = {"Conv", "Gemm", "MatMul"}
_BETWEEN_CONVS = {"Add", "AveragePool", "Clip", "Concat", "LeakyRelu", "MaxPool", "Mul", "Relu", "Resize", "Sigmoid"}
# 7 bits. Without VNNI, an x86 CPU's sums of signed 8-bit products overflow, and unsigned weights forgo VNNI's speed.
_LARGEST_WEIGHT = 64


class _Feeds:
    def __init__(self, feeds: Iterable[dict[str, Any]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def quantise(source: Path, target: Path, feeds: Iterable[dict[str, Any]]) -> None:
    """Weights get a scale for each output channel, and activations one from their range on `feeds`."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    filters = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for tensor in model.graph.initializer:
        if tensor.name in filters:
            tensor.CopyFrom(onnx.numpy_helper.from_array(_rounded(onnx.numpy_helper.to_array(tensor)), tensor.name))
    silenced = logging.root.manager.disable
    logging.disable(max(silenced, logging.WARNING))  # its advice is about steps that the exporter has taken
    try:
        with blaming_onnx():
            quantization.quantize_static(
                model,
                target,
                _Feeds(feeds),
                nodes_to_quantize=_worthwhile_nodes(model.graph),
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                use_external_data_format=Path(f"{source}.data").exists(),
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
            )
    finally:
        logging.disable(silenced)


def _rounded(weight: np.ndarray) -> np.ndarray:
    """On the grid that the quantiser will choose, with each kernel's sum as near as it can be to what it was.

    Neighbouring pixels are alike, so a kernel's errors reach the output mostly through their sum.
    """
    kernels = weight.reshape(*weight.shape[:2], -1)
    steps = np.abs(kernels).max((1, 2), keepdims=True).clip(1e-30) / _LARGEST_WEIGHT
    nearest = np.rint(kernels / steps)
    errors = kernels / steps - nearest
    owed = np.rint(errors.sum(2, keepdims=True))
    ranks = (-errors * owed).argsort(2).argsort(2)  # those that were closest to going the other way do so
    return ((nearest + np.sign(owed) * (ranks < np.abs(owed))) * steps).reshape(weight.shape)


def _worthwhile_nodes(graph: Any) -> list[str]:
    """The layers with weights, and the ops between convs, which would otherwise go to float and back.

    All else stays float: a transformer's residual stream and attention scores have outliers that 8 bits can't span.
    """
    constants = {"", *(tensor.name for tensor in graph.initializer)}
    chosen: list[str] = []
    from_convs: set[str] = set()
    for node in graph.node:
        variables = set(node.input) - constants
        is_between = node.op_type in _BETWEEN_CONVS and variables <= from_convs
        if is_between or (node.op_type in _WEIGHTED and node.input[1] in constants):
            chosen.append(node.name)
            from_convs.update(node.output if is_between or node.op_type == "Conv" else ())
    if not chosen:
        raise ValueError("it has no conv or linear layer to quantise")
    return chosen
