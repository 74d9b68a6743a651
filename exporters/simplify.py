"""Optimizations of an ONNX graph that preserve its outputs."""

from collections import Counter
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir
import onnxsim

from exporters.files import get_initializers, needs_external_data
from exporters.shortcuts import replace_channel_padding

MAX_FOLDED_ELEMENTS = 4096
"""In a large model, onnxsim sees only the initializers up to this size."""


def simplify_model(model: onnx_ir.Model) -> onnx_ir.Model:
    """Run onnxsim, unless it fails or adds nodes, and then `apply_runtime_rewrites`."""
    with suppress(RuntimeError, onnx.checker.ValidationError):  # The pass is optional.
        model = min(_run_onnxsim(model), model, key=lambda candidate: len(candidate.graph))
    return apply_runtime_rewrites(model)


def apply_runtime_rewrites(model: onnx_ir.Model) -> onnx_ir.Model:
    """Apply, in place, the rewrites that onnxruntime lacks. A latency measurement needs no more."""
    _flush_denormals(model)
    _prevent_skip_layer_norm_fusion(model)
    replace_channel_padding(model)
    return model


def summarize_workload(model: onnx_ir.Model) -> tuple[Counter[str], int]:
    """Return the operator counts and the nonzero weight count; every rewrite changes one."""
    nonzero_count = sum(
        int(np.count_nonzero(tensor.numpy())) for tensor in get_initializers(model).values()
    )
    return Counter(node.op_type for node in model.graph), nonzero_count


def _run_onnxsim(model: onnx_ir.Model) -> onnx_ir.Model:
    """Simplify `model`. onnxsim copies it several times, so large weights are passed as inputs."""
    detached = get_initializers(model) if needs_external_data(model) else {}
    detached = {
        name: tensor for name, tensor in detached.items() if tensor.size > MAX_FOLDED_ELEMENTS
    }
    source = model.clone() if detached else model
    for name in detached:
        source.graph.inputs.append(source.graph.initializers.pop(name))
    simplified = onnx_ir.from_proto(onnxsim.simplify(onnx_ir.to_proto(source))[0])
    simplified.metadata_props.clear()  # onnxsim records its own options there.
    simplified.metadata_props.update(model.metadata_props)
    for value in [value for value in simplified.graph.inputs if value.name in detached]:
        simplified.graph.inputs.remove(value)
        value.const_value = detached[str(value.name)]
        simplified.graph.register_initializer(value)
    return simplified


def _prevent_skip_layer_norm_fusion(model: onnx_ir.Model) -> None:
    """Replace an `Add` before a layer norm by `Sum`, which onnxruntime does not fuse.

    On a CPU, the fused operator is several times slower than the two separate ones.
    """
    norm_inputs = {node.inputs[0] for node in model.graph if node.op_type == "LayerNormalization"}
    for node in model.graph:
        if node.op_type == "Add" and node.outputs[0] in norm_inputs:
            node.op_type = "Sum"


def _flush_denormals(model: onnx_ir.Model) -> None:
    """Set denormal weights to zero. They change no result, and can slow a kernel severely."""
    for name, tensor in get_initializers(model).items():
        if tensor.dtype == onnx_ir.DataType.FLOAT:
            values = tensor.numpy()
            is_denormal = (values != 0) & (np.abs(values) < np.finfo(np.float32).tiny)
            if is_denormal.any():
                flushed = np.asarray(values * ~is_denormal)
                model.graph.initializers[name].const_value = onnx_ir.Tensor(flushed, name=name)
