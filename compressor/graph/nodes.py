"""Read and write the arguments of ATen nodes by their schema names."""

from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node

RESHAPE_OPERATORS = ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
VIEW_OPERATORS = (*RESHAPE_OPERATORS, "alias", "clone", "contiguous", "to")


def get_operator_name(node: Node) -> str:
    """Return `conv2d` for any overload of aten.conv2d, and `""` for a node that is not ATen."""
    is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    return get_schema(node).name.removeprefix("aten::") if is_aten else ""


def get_schema(node: Node) -> Any:
    """Return the operator's `torch.FunctionSchema`, or `None` for any other node."""
    return getattr(node.target, "_schema", None)


@cache
def _index_parameters(target: Any) -> dict[str, tuple[int, Any]]:
    """Return the position and the default value of each parameter of the operator `target`."""
    return {a.name: (i, a.default_value) for i, a in enumerate(target._schema.arguments)}


def get_argument(node: Node, name: str) -> Any:
    """Return the value or default of argument `name`, or `None` if the overload lacks it."""
    if name not in _index_parameters(node.target):
        return None
    position, default = _index_parameters(node.target)[name]
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def set_argument(node: Node, name: str, value: Any) -> None:
    """Set argument `name`, whether it is passed by position or by keyword."""
    position, _ = _index_parameters(node.target)[name]
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def create_tensor_node(graph: Graph, name: str) -> Node:
    """Like `graph.get_attr`, without its warning that the module lacks the tensor."""
    return graph.create_node("get_attr", name)


def is_exclusive_tensor(node: Node) -> bool:
    """Whether `node` is a stored tensor with exactly one user."""
    return node.op == "get_attr" and len(node.users) == 1
