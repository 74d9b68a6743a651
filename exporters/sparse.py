"""Store sparse weights as their nonzero values and a bit mask.

Standard operators rebuild them once, when a runtime folds constants. The kernels stay dense.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

MIN_ELEMENTS = 256
MAX_DENSITY = 0.9


def pack_zeros(model: onnx.ModelProto) -> onnx.ModelProto:
    """Pack, in place, each float32 initializer whose density is below `MAX_DENSITY`."""
    graph, nodes = model.graph, list[onnx.NodeProto]()
    for tensor in list(graph.initializer):
        flat = numpy_helper.to_array(tensor).ravel()
        is_sparse = len(flat) >= MIN_ELEMENTS and np.count_nonzero(flat) < MAX_DENSITY * len(flat)
        if flat.dtype == np.float32 and is_sparse:
            nodes += _create_unpacking_nodes(graph, tensor.name, flat, list(tensor.dims))
            graph.initializer.remove(tensor)
    nodes += graph.node
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def _create_unpacking_nodes(
    graph: onnx.GraphProto, name: str, flat: np.ndarray, shape: list[int]
) -> list[onnx.NodeProto]:
    """Return nodes that compute the weight `name` of `shape`, whose elements are `flat`.

    The cumulative sum of the mask, times the mask, indexes `[0, *nonzero values]`.
    """
    nodes: list[onnx.NodeProto] = []

    def add_constant(value: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(value, f"{name}.{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def add_node(operator: str, *operands: str, **attributes: Any) -> str:
        nodes.append(
            helper.make_node(operator, operands, [f"{name}.step{len(nodes)}"], **attributes)
        )
        return nodes[-1].output[0]

    def add_int64_constant(*values: int) -> str:
        return add_constant(np.array(values, np.int64))

    packed_mask = add_constant(np.packbits(flat != 0)[:, None])
    mask_bytes = add_node("Cast", packed_mask, to=onnx.TensorProto.INT32)
    shifted = add_node("Div", mask_bytes, add_constant(2 ** np.arange(7, -1, -1, dtype=np.int32)))
    bits = add_node("Mod", shifted, add_constant(np.array([2], np.int32)))
    bits = add_node("Reshape", bits, add_int64_constant(-1))
    bits = add_node("Slice", bits, add_int64_constant(0), add_int64_constant(len(flat)))
    indices = add_node("Mul", add_node("CumSum", bits, add_constant(np.array(0))), bits)
    values = add_constant(np.concatenate([np.zeros(1, np.float32), flat[flat != 0]]))
    add_node("Reshape", add_node("Gather", values, indices), add_int64_constant(*shape))
    nodes[-1].output[0] = name
    return nodes
