"""ONNX Runtime's two ways to quantise a file. Weights get a scale for each output channel in both."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from prune_kit.exporting.onnx import blaming_onnx, weights_beside
from prune_kit.exporting.tables import quantise_tables

# Each activation's range is found as the file runs, or once, on calibration data.
DYNAMIC, STATIC = "dynamic", "static"
_CONVS, _LINEAR = {"Conv", "ConvTranspose"}, {"Gemm", "MatMul"}
_REARRANGING = {"Concat", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_BETWEEN_CONVS = {"Add", "AveragePool", "Clip", "Concat", "LeakyRelu", "MaxPool", "Mul", "Relu", "Resize", "Sigmoid"}
# 7 bits. Without VNNI, an x86 CPU's sums of signed 8-bit products overflow, and unsigned weights forgo VNNI's speed.
_LARGEST_WEIGHT = 64


class _Feeds:
    def __init__(self, feeds: Iterable[dict[str, Any]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def methods_for(source: Path) -> list[str]:
    """The quantisation methods worth trying. The dynamic one leaves convs in float, since its own are slower."""
    graph = _loaded(source).graph
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    convs, linear = (
        sum(sizes.get(node.input[1], 0) for node in graph.node if node.op_type in kinds) for kinds in (_CONVS, _LINEAR)
    )
    return [DYNAMIC, STATIC] if linear > convs else [STATIC]


def quantise(source: Path, target: Path, method: str, feeds: Iterable[dict[str, Any]]) -> None:
    """Write the int8 file. Only the static method reads `feeds`."""
    import onnx
    from onnxruntime import quantization

    model = _loaded(source)
    shared = {"per_channel": True, "reduce_range": True, "use_external_data_format": weights_beside(source).exists()}
    if not (nodes := _worthwhile_nodes(model.graph)):
        raise ValueError("int8 needs a conv or a linear layer to quantise, and this model has none.")
    quantise_tables(model.graph, [*_read_in(model.graph), *(value.name for value in model.graph.output)])
    _keep_sums_apart(model.graph)
    with _quiet(), blaming_onnx():
        if method == DYNAMIC:
            quantization.quantize_dynamic(model, target, ["MatMul"], **shared)
            return
        filters = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
        for tensor in model.graph.initializer:
            if tensor.name in filters:
                tensor.CopyFrom(onnx.numpy_helper.from_array(_rounded(onnx.numpy_helper.to_array(tensor)), tensor.name))
        quantization.quantize_static(
            model,
            target,
            _Feeds(feeds),
            nodes_to_quantize=nodes,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": sorted(_LINEAR)},
            **shared,
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the quantiser's advice, which is about steps that the exporter has already taken."""
    silenced, handler = logging.root.manager.disable, logging.NullHandler()
    logging.disable(max(silenced, logging.WARNING))
    logging.root.addHandler(handler)  # or its first message would configure the user's root logger
    try:
        with np.errstate(invalid="ignore"):  # it also takes the range of masked scores, which stay float
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(silenced)


def _loaded(source: Path) -> Any:
    """With each layer's weight stored as the layer reads it, since the quantiser takes no other.

    The exporter leaves it to the graph to transpose or split a large weight that has several readers.
    """
    import onnx
    from onnx.reference import ReferenceEvaluator

    model = onnx.load(source)
    graph, opsets = model.graph, {one.domain: one.version for one in model.opset_import}
    stored, outputs = {tensor.name: tensor for tensor in graph.initializer}, {value.name for value in graph.output}
    sources: set[str] = set()
    for node in list(graph.node):
        if node.op_type in _REARRANGING and stored.keys() >= set(node.input) and outputs.isdisjoint(node.output):
            arrays = {name: onnx.numpy_helper.to_array(stored[name]) for name in node.input}
            for name, array in zip(node.output, ReferenceEvaluator(node, opsets=opsets).run(None, arrays)):
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
                stored[name] = graph.initializer[-1]
            sources.update(node.input)
            graph.node.remove(node)
    unread = sources - outputs - set(_read_in(graph))
    for place in reversed([place for place, tensor in enumerate(graph.initializer) if tensor.name in unread]):
        del graph.initializer[place]
    # The quantiser transposes the weights of a Gemm, and their old shapes would then contradict it.
    for place in reversed([place for place, value in enumerate(graph.value_info) if value.name in stored]):
        del graph.value_info[place]
    return model


def _keep_sums_apart(graph: Any) -> None:
    """Write an Add before a LayerNorm as the equal Sum, which ONNX Runtime does not fuse with the norm.

    Its fused CPU kernel takes several times as long as the two apart, and a tenth of an int8 transformer's time.
    """
    normed = {node.input[0] for node in graph.node if node.op_type == "LayerNormalization"}
    for node in graph.node:
        if node.op_type == "Add" and node.output[0] in normed:
            node.op_type = "Sum"


def _read_in(graph: Any) -> Iterator[str]:
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _read_in(attribute.g)


def _rounded(weight: np.ndarray) -> np.ndarray:
    """A conv's weight on the quantiser's grid, rounded so that each kernel keeps its sum as nearly as it can.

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
        # A grouped transposed conv has no axis of output channels to hold the scales.
        is_grouped = node.op_type == "ConvTranspose" and any(
            one.name == "group" and one.i > 1 for one in node.attribute
        )
        if is_between or (node.op_type in _CONVS | _LINEAR and node.input[1] in constants and not is_grouped):
            chosen.append(node.name)
            from_convs.update(node.output if is_between or node.op_type in _CONVS else ())
    return chosen
