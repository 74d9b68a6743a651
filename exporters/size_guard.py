"""Make an ONNX model fail on input shapes that violate its size constraints.

ONNX has no assertion. The guard reshapes one input to `its shape + violated`, where `violated` is
0 or 1: the identity for valid shapes, and an error in every runtime otherwise.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir

from exporters.constraints import SizeConstraints, interpret_constraint
from exporters.files import add_initializer

METADATA_KEY = "size_constraints"
ONNX_OPERATORS = {
    "Add": "Add",
    "Mult": "Mul",
    "Mod": "Mod",
    "Eq": "Equal",
    "Lt": "Less",
    "LtE": "LessOrEqual",
    "Gt": "Greater",
    "GtE": "GreaterOrEqual",
    "BitAnd": "And",
    "BitOr": "Or",
    "min": "Min",
    "max": "Max",
}


def store_constraints(model: onnx_ir.Model, constraints: SizeConstraints) -> None:
    """Record `constraints` in the model's metadata, unless there are none."""
    if constraints:
        model.metadata_props[METADATA_KEY] = json.dumps(constraints)


def load_constraints(metadata: Mapping[str, str]) -> SizeConstraints:
    """Return the constraints that `store_constraints` recorded."""
    return tuple(json.loads(metadata.get(METADATA_KEY, "[]")))


def insert_size_guard(model: onnx_ir.Model) -> None:
    """Enforce the constraints in the model's metadata. Without any, the graph is not modified."""
    if not (constraints := load_constraints(model.metadata_props)):
        return
    source = next(value for value in model.graph.inputs if value.uses())
    uses = list(source.uses())
    builder = _GuardBuilder(model)
    is_valid = None
    for constraint in constraints:
        is_satisfied = interpret_constraint(constraint, builder.read_size, builder.apply_operator)
        is_valid = (
            is_satisfied if is_valid is None else builder.add_node("And", is_valid, is_satisfied)
        )
    violated = builder.add_node("Where", is_valid, 0, 1)
    shape = builder.add_node("Add", builder.add_node("Shape", source), violated)
    guarded = builder.add_node("Reshape", source, shape)
    # The declared shape keeps shape inference, and the fusions that need it, working downstream.
    guarded.type, guarded.shape = source.type, source.shape
    builder.nodes[-1].name = f"input shapes must satisfy: {' and '.join(constraints)}"
    for user, index in uses:
        user.replace_input_with(index, guarded)
    model.graph.insert_before(model.graph[0], builder.nodes)


class _GuardBuilder:
    """Collects the guard's nodes, which compute on int64 and bool tensors of shape `[1]`."""

    def __init__(self, model: onnx_ir.Model) -> None:
        self.model = model
        self.inputs = {value.name: value for value in model.graph.inputs}
        self.nodes: list[onnx_ir.Node] = []

    def add_node(self, op_type: str, *operands: Any, **attributes: int) -> onnx_ir.Value:
        name = f"size_guard.{len(self.nodes)}"
        inputs = [
            add_initializer(self.model, f"{name}.{index}", np.array([operand], np.int64))
            if isinstance(operand, int)
            else operand
            for index, operand in enumerate(operands)
        ]
        node = onnx_ir.node(op_type, inputs, attributes, name=name)
        node.outputs[0].name = name
        self.nodes.append(node)
        return node.outputs[0]

    def read_size(self, input_name: str, axis: int) -> onnx_ir.Value:
        return self.add_node("Gather", self.add_node("Shape", self.inputs[input_name]), axis)

    def apply_operator(self, name: str, a: Any, b: Any) -> onnx_ir.Value:
        if name == "NotEq":
            return self.add_node("Not", self.add_node("Equal", a, b))
        if name == "FloorDiv":  # ONNX's integer Div truncates towards zero.
            return self.add_node("Div", self.add_node("Sub", a, self.add_node("Mod", a, b)), b)
        return self.add_node(ONNX_OPERATORS[name], a, b)
