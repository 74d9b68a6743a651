"""Convert an exported program to an ONNX graph."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch._export import utils as export_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils._pytree import tree_unflatten

from exporters.decompositions import decompose_for_onnx
from exporters.errors import InputError, summarize_error
from exporters.program import Program
from exporters.signature import name_outputs
from exporters.size_guard import insert_size_guard, store_constraints
from exporters.symbolic_shapes import read_size_constraints
from exporters.tied_weights import deduplicate_tied_weights
from exporters.tracing import configure_tracing

DEFAULT_OPSET = 20

_build_registry_once = cache(ONNXRegistry.from_torchlib)
_materialize_operators_once = cache(export_utils._materialize_cpp_cia_ops)


def convert_to_onnx(program: Program, opset: int = DEFAULT_OPSET) -> onnx_ir.Model:
    """Return the stock torch.onnx export of `program`, without stack traces or local paths.

    The size constraints are recorded in the metadata; `finalize_model` enforces them.
    """
    spec = program.exported.call_spec.out_spec
    assert spec is not None
    names = name_outputs(tree_unflatten(range(spec.num_leaves), spec))
    try:
        with configure_tracing(), _cache_operator_tables():
            converted = torch.onnx.export(
                decompose_for_onnx(program.exported),
                input_names=list(program.example),
                output_names=[f"{name}_out" if name in program.example else name for name in names],
                opset_version=opset,
                verbose=False,
            )
    except Exception as error:
        raise InputError(_describe_conversion_error(error)) from error
    assert converted is not None
    model = converted.model
    if model.opset_imports[""] != opset:  # torch only logs a failed version conversion.
        raise InputError(f"this model cannot be written in opset {opset}; try {DEFAULT_OPSET}")
    for value, (name, x) in zip(model.graph.inputs, program.example.items(), strict=True):
        assert value.shape is not None  # A specialized size may still carry a symbol.
        value.shape = onnx_ir.Shape(
            [
                value.shape[i] if i in program.dynamic_axes[name] else x.shape[i]
                for i in range(x.ndim)
            ]
        )
    ClearMetadataAndDocStringPass()(model)
    # The decompositions for ONNX can add guards to those of the capture.
    constraints = program.size_constraints + read_size_constraints(
        program.exported, program.dynamic_axes
    )
    store_constraints(model, tuple(dict.fromkeys(constraints)))
    return model


def finalize_model(model: onnx_ir.Model) -> onnx_ir.Model:
    """Prepare `model` for delivery, in place. It runs last, as optimizers could undo it."""
    deduplicate_tied_weights(model)
    insert_size_guard(model)
    opsets = [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]
    model.ir_version = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    for value in onnx_ir.convenience.create_value_mapping(model.graph).values():
        value.metadata_props.clear()  # The field exists from IR version 10.
    return model


@contextmanager
def _cache_operator_tables() -> Iterator[None]:
    """Reuse two tables that torch.onnx rebuilds in every export, at a cost of about a second."""
    with (
        patch.object(ONNXRegistry, "from_torchlib", staticmethod(_build_registry_once)),
        patch.object(export_utils, "_materialize_cpp_cia_ops", _materialize_operators_once),
    ):
        yield


def _describe_conversion_error(error: BaseException) -> str:
    """Name the operator that torch.onnx was translating; its exceptions do not carry the node."""
    cause: BaseException | None = error
    while cause is not None:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            node = frame.f_locals.get("node")
            if isinstance(node, torch.fx.Node) and node.op == "call_function":
                return (
                    f"torch.onnx cannot export the operator {node.target} "
                    f"({summarize_error(error)})"
                )
        cause = cause.__cause__
    return f"torch.onnx cannot export the model ({summarize_error(error)})"
