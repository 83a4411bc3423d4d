"""Embedding tables in 8 bits. They take no time to look up, but are often most of a text model's file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

# A smaller table saves little room, and may hold constants that must stay exact, such as anchors or angles.
FEWEST_VALUES = 2**20


def quantise_tables(graph: Any, reads: Iterable[str]) -> None:
    """Each row gets its own scale, since ONNX Runtime's one scale for a table drowns its short rows.

    `reads` has each value's name once for every time that it is read. A table that is not only looked up stays float.
    """
    from onnx import TensorProto, helper, numpy_helper

    lookups = [
        node
        for node in graph.node
        if node.op_type == "Gather" and not any(one.name == "axis" and one.i for one in node.attribute)
    ]
    all_reads, looked_up, tables = Counter(reads), Counter(node.input[0] for node in lookups), set()
    for tensor in list(graph.initializer):
        is_table = tensor.data_type == TensorProto.FLOAT and len(tensor.dims) == 2
        if not (is_table and 0 < looked_up[tensor.name] == all_reads[tensor.name]):
            continue
        if (rows := numpy_helper.to_array(tensor)).size >= FEWEST_VALUES and np.isfinite(rows).all():
            scales = np.abs(rows).max(1, keepdims=True).clip(1e-30) / 127
            tensor.CopyFrom(numpy_helper.from_array(np.rint(rows / scales).astype(np.int8), tensor.name))
            graph.initializer.append(numpy_helper.from_array(scales, f"{tensor.name}_row_scales"))
            tables.add(tensor.name)
    for node in (node for node in lookups if node.input[0] in tables):
        (table, ids), result, place = node.input, node.output[0], list(graph.node).index(node)
        node.output[0] = f"{result}_int8"
        steps = [
            helper.make_node("Cast", [f"{result}_int8"], [f"{result}_float"], f"{result}_cast", to=TensorProto.FLOAT),
            helper.make_node("Gather", [f"{table}_row_scales", ids], [f"{result}_scales"], f"{result}_gather"),
            helper.make_node("Mul", [f"{result}_float", f"{result}_scales"], [result], f"{result}_mul"),
        ]
        for offset, step in enumerate(steps, 1):
            graph.node.insert(place + offset, step)
