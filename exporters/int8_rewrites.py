"""Graph rewrites that complement onnxruntime's quantizer."""

import numpy as np
import onnx_ir
from onnx_ir.convenience import replace_nodes_and_values
from onnx_ir.passes.common import RemoveUnusedNodesPass

from exporters.files import add_initializer

CHANNEL_ALIGNMENT = 4
MIN_TABLE_ELEMENTS = 2**16


def pad_input_channels(model: onnx_ir.Model) -> bool:
    """Zero-pad each convolution's input channels to a multiple of 4. Returns whether any changed.

    One of onnxruntime's integer convolution kernels requires that, and an image has 3 channels.
    """
    is_changed = False
    for node in [node for node in model.graph if node.op_type == "Conv"]:
        source, weight = node.inputs[:2]
        if not (weight and weight.const_value) or node.attributes.get_int("group", 1) > 1:
            continue
        kernel = weight.const_value.numpy()
        if missing_count := -kernel.shape[1] % CHANNEL_ALIGNMENT:
            margins = np.zeros((kernel.ndim, 2), np.int64)
            margins[1, 1] = missing_count
            pads = add_initializer(model, f"{node.name}.pads", margins.T.flatten())
            pad = _create_node("Pad", [source, pads], f"{node.name}.pad")
            model.graph.insert_before(node, pad)
            node.replace_input_with(0, pad.outputs[0])
            padded = add_initializer(model, f"{node.name}.weight", np.pad(kernel, margins))
            node.replace_input_with(1, padded)
            is_changed = True
    RemoveUnusedNodesPass()(model)
    return is_changed


def quantize_embeddings(model: onnx_ir.Model) -> None:
    """Store each large lookup table as int8 with one scale per row, and dequantize after lookup."""
    for table in list(model.graph.initializers.values()):
        if not _is_embedding_table(table) or table.const_value is None:
            continue
        rows = table.const_value.numpy()
        scales = np.abs(rows).max(axis=1, keepdims=True, initial=1e-30) / 127
        codes = np.round(rows / scales).astype(np.int8)
        codes_value = add_initializer(model, f"{table.name}.int8", codes)
        scales_value = add_initializer(model, f"{table.name}.scales", scales)
        for lookup in table.consumers():
            indices, name = lookup.inputs[1], lookup.outputs[0].name
            gather_codes = _create_node("Gather", [codes_value, indices], f"{name}.codes")
            gather_scales = _create_node("Gather", [scales_value, indices], f"{name}.scales")
            cast = _create_node("Cast", [gather_codes.outputs[0]], f"{name}.cast", to=table.dtype)
            product = _create_node("Mul", [*cast.outputs, *gather_scales.outputs], f"{name}.mul")
            nodes = [gather_codes, gather_scales, cast, product]
            replace_nodes_and_values(
                model.graph, lookup, [lookup], nodes, lookup.outputs, product.outputs
            )
    RemoveUnusedNodesPass()(model)


def _is_embedding_table(value: onnx_ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or tensor.dtype != onnx_ir.DataType.FLOAT or len(tensor.shape) != 2:
        return False
    return tensor.size >= MIN_TABLE_ELEMENTS and all(
        node.op_type == "Gather" and index == 0 and node.attributes.get_int("axis", 0) == 0
        for node, index in value.uses()
    )


def _create_node(
    operator: str, inputs: list[onnx_ir.Value | None], name: str, **attributes: int | None
) -> onnx_ir.Node:
    node = onnx_ir.node(operator, inputs, attributes, name=name)
    node.outputs[0].name = f"{name}.output"
    return node
