"""Convert a network to and from JSON and tensors, so that opening a run never unpickles."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from compressor.graph.network import Network
from compressor.graph.nodes import get_operator_name
from exporters.errors import InputError

type GraphDescription = dict[str, Any]

TORCH_CONSTANTS = torch.dtype | torch.layout | torch.memory_format
STORABLE_FUNCTIONS: dict[str, Any] = {
    function.__name__: function
    for function in (
        *(operator.getitem, operator.add, operator.sub, operator.mul, operator.neg, operator.pow),
        *(operator.floordiv, operator.truediv, operator.mod, operator.and_, operator.or_),
        *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
        *(math.ceil, math.floor, math.trunc),
        *(torch.sym_int, torch.sym_float, torch.sym_min, torch.sym_max, torch.sym_not),
        *(torch.ops.higher_order.cond, torch.ops.higher_order.while_loop),
    )
}
"""The targets other than ATen operators that a stored graph may call, by their stored name."""


def serialize_network(network: Network) -> tuple[GraphDescription, dict[str, Tensor]]:
    """Return a JSON description and named CPU tensors. Raise `InputError` for a custom operator."""
    tensors = {f"example/{name}": x.clone() for name, x in network.example.items()}
    description = _serialize_module(network.body, "weights/", tensors) | {
        "dynamic": network.dynamic_axes,
        "size_constraints": list(network.size_constraints),
    }
    return description, {name: x.detach().cpu().contiguous() for name, x in tensors.items()}


def deserialize_network(description: GraphDescription, tensors: dict[str, Tensor]) -> Network:
    graph, attributes = _deserialize_graph(description, "weights/", tensors)
    dynamic_axes = description["dynamic"]
    example = {name: tensors[f"example/{name}"] for name in dynamic_axes}
    return Network(graph, attributes, example, dynamic_axes, tuple(description["size_constraints"]))


def _serialize_module(
    module: GraphModule, prefix: str, tensors: dict[str, Tensor]
) -> GraphDescription:
    """Describe the graph and its control-flow subgraphs, and add their tensors under `prefix`."""
    parameters, subgraphs = [], {}
    for name in dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="get_attr")):
        value = operator.attrgetter(name)(module)
        if isinstance(value, GraphModule):
            subgraphs[name] = _serialize_module(value, f"{prefix}{name}/", tensors)
            continue
        tensors[prefix + name] = value
        if isinstance(value, nn.Parameter):
            parameters.append(name)
    nodes = [
        [
            node.name,
            node.op,
            _get_target_name(node),
            _encode_argument(list(node.args)),
            _encode_argument(node.kwargs),
        ]
        for node in module.graph.nodes
    ]
    return {"nodes": nodes, "parameters": parameters, "subgraphs": subgraphs}


def _deserialize_graph(
    description: GraphDescription, prefix: str, tensors: dict[str, Tensor]
) -> tuple[Graph, dict[str, Any]]:
    """Return the graph, and the tensors and subgraphs that its `get_attr` nodes name."""
    graph, nodes, attributes = Graph(), dict[str, Node](), dict[str, Any]()
    for name, op, target, args, kwargs in description["nodes"]:
        if op == "call_function":
            target = STORABLE_FUNCTIONS.get(target) or operator.attrgetter(target)(torch.ops.aten)
        elif not all(part.replace("_", "").isalnum() for part in target.split(".")):
            # torch.fx writes such targets into the source code that it generates.
            raise InputError(f"the stored graph is damaged at node {name!r}")
        elif op == "get_attr" and target in description["subgraphs"]:
            subgraph, root = _deserialize_graph(
                description["subgraphs"][target], f"{prefix}{target}/", tensors
            )
            attributes[target] = GraphModule(root, subgraph)
        elif op == "get_attr":
            value = tensors[prefix + target]
            attributes[target] = (
                nn.Parameter(value) if target in description["parameters"] else value
            )
        args, kwargs = _decode_argument(args, nodes), _decode_argument(kwargs, nodes)
        nodes[name] = graph.create_node(op, target, tuple(args), kwargs, name)
    return graph, attributes


def _get_target_name(node: Node) -> str:
    if get_operator_name(node) or isinstance(node.target, str):
        return str(node.target).removeprefix("aten.")
    if node.target not in STORABLE_FUNCTIONS.values():
        raise InputError(f"a graph with {node.target} cannot be stored; use `gatecut compress`")
    return node.target.__name__


def _encode_argument(value: Any) -> Any:
    if isinstance(value, Node):
        return {"node": value.name}
    if isinstance(value, TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, dict):
        return {"dict": {key: _encode_argument(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        return {"tuple": [_encode_argument(item) for item in value]}
    if isinstance(value, list):
        return [_encode_argument(item) for item in value]
    return "cpu" if isinstance(value, torch.device) else value


def _decode_argument(value: Any, nodes: dict[str, Node]) -> Any:
    match value:
        case {"node": name}:
            return nodes[name]
        case {"torch": name} if isinstance(getattr(torch, name), TORCH_CONSTANTS):
            return getattr(torch, name)
        case {"dict": items}:
            return {key: _decode_argument(item, nodes) for key, item in items.items()}
        case {"tuple": items}:
            return tuple(_decode_argument(item, nodes) for item in items)
        case list():
            return [_decode_argument(item, nodes) for item in value]
    return value
