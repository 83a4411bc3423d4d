"""ONNX Runtime's static quantisation."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from prune_kit.exporting.onnx import blaming_onnx

_WEIGHTED = {"Conv", "Gemm", "MatMul"}
_BETWEEN_CONVS = {"Add", "AveragePool", "Clip", "Concat", "LeakyRelu", "MaxPool", "Mul", "Relu", "Resize", "Sigmoid"}


class _Feeds:
    def __init__(self, feeds: Iterable[dict[str, Any]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def quantise(source: Path, target: Path, feeds: Iterable[dict[str, Any]]) -> None:
    """Weights get a scale for each output channel, and activations one from their range on `feeds`."""
    from onnxruntime import quantization

    silenced = logging.root.manager.disable
    logging.disable(max(silenced, logging.WARNING))  # its advice is about steps that the exporter has taken
    try:
        with blaming_onnx():
            quantization.quantize_static(
                source,
                target,
                _Feeds(feeds),
                nodes_to_quantize=_worthwhile_nodes(source),
                per_channel=True,
                reduce_range=True,  # without VNNI, an x86 CPU's sums of 8-bit products overflow
                activation_type=quantization.QuantType.QUInt8,
                use_external_data_format=Path(f"{source}.data").exists(),
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
            )
    finally:
        logging.disable(silenced)


def _worthwhile_nodes(path: Path) -> list[str]:
    """The layers with weights, and the ops between convs, which would otherwise go to float and back.

    All else stays float: a transformer's residual stream and attention scores have outliers that 8 bits can't span.
    """
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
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
