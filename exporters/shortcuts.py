"""Replace channel padding in residual shortcuts, which ends onnxruntime's blocked layout.

After such a `Pad`, every residual `Add` needs two layout conversions and cannot be fused.
"""

import numpy as np
import onnx_ir
from onnx_ir.convenience import get_const_tensor
from onnx_ir.passes.common import RemoveUnusedNodesPass

from exporters.files import add_initializer

MAX_CHANNELS = 256
"""The convolution's cost is quadratic in the channel count, and the saving is linear."""


def replace_channel_padding(model: onnx_ir.Model) -> None:
    """Replace zero-channel padding, and any subsampling before it, by one 1×1 convolution."""
    for pad in [node for node in model.graph if node.op_type == "Pad"]:
        if (padding := _get_channel_padding(pad)) is None:
            continue
        source, strides = pad.inputs[0], np.ones(2, int)
        channels = source.shape[1] if source and source.shape else None
        if not isinstance(channels, int) or channels > MAX_CHANNELS:
            continue
        while source and (node := source.producer()) and (steps := _get_subsampling_strides(node)):
            source, strides = node.inputs[0], strides * steps
        matrix = np.pad(np.eye(channels, dtype=np.float32), (padding, (0, 0)))
        weight = add_initializer(model, f"{pad.outputs[0].name}.weight", matrix[..., None, None])
        convolution = onnx_ir.node(
            "Conv", [source, weight], {"strides": strides.tolist()}, name=pad.name
        )
        onnx_ir.convenience.replace_nodes_and_values(
            model.graph, pad, [pad], [convolution], pad.outputs, convolution.outputs
        )
        RemoveUnusedNodesPass()(model)


def _get_channel_padding(pad: onnx_ir.Node) -> tuple[int, int] | None:
    """Return the zero channels added before and after, if `pad` feeds a float32 residual sum."""
    is_summed = any(user.op_type == "Add" for user in pad.outputs[0].consumers())
    is_float = pad.outputs[0].dtype == onnx_ir.DataType.FLOAT
    if not (is_summed and is_float) or pad.attributes.get_string("mode", "constant") != "constant":
        return None
    match _get_constant_operands(pad):
        case [[0, before, 0, 0, 0, after, 0, 0], *fill] if fill in ([], [[0]]):
            return (before, after) if min(before, after) >= 0 else None
    return None


def _get_subsampling_strides(node: onnx_ir.Node) -> list[int] | None:
    """Return the height and width strides, if `node` is a `Slice` that only subsamples."""
    match _get_constant_operands(node) if node.op_type == "Slice" else None:
        case [starts, ends, axes, steps] if not any(starts) and {*axes} <= {2, 3}:
            if min(ends) >= 2**31 - 1 and min(steps) > 0:
                by_axis = dict(zip(axes, steps, strict=True))
                return [by_axis.get(2, 1), by_axis.get(3, 1)]
    return None


def _get_constant_operands(node: onnx_ir.Node) -> list[list[int]] | None:
    """Return the node's inputs after the first as flat lists, if all are constants."""
    operands = list(node.inputs[1:])
    while operands and operands[-1] is None:
        operands.pop()
    tensors = [get_const_tensor(x) for x in operands if x is not None]
    values = [x.numpy().reshape(-1).tolist() for x in tensors if x is not None]
    return values if len(values) == len(operands) else None
