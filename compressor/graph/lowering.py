"""Lower an exported program to a `Network`, in the canonical form that the rules expect."""

import operator
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_unflatten

from compressor.graph.constants import fold_constants
from compressor.graph.core_aten import recompose_operators
from compressor.graph.mutation import remove_dead_code, remove_mutation
from compressor.graph.network import Network
from compressor.graph.nodes import get_argument, get_operator_name
from exporters.program import Program

aten = torch.ops.aten
# These wrap a subgraph, which is their first node argument, in a no_grad or autocast block.
WRAPPER_OPERATORS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
ASSERTION_OPERATORS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size")


def lower_program(program: Program) -> Network:
    """Return a network with its own copy of the weights of `program`.

    Its graph has no assertions, no autocast or no_grad blocks, no avoidable mutation, and no
    constant subexpressions.
    """
    graph, tensors = Graph(), dict[str, Any]()
    exported = program.exported
    stored = {**exported.state_dict, **exported.constants}
    attributes: dict[tuple[Any, ...], Node] = {}
    sources = []
    for spec in exported.graph_signature.input_specs:
        if spec.target is None:
            sources.append(graph.placeholder(spec.arg.name))
            continue
        value: Any = stored[spec.target]
        storage_key = (value.data_ptr(), value.shape, value.stride())  # Tied weights share a node.
        if storage_key not in attributes:
            name = spec.target.removeprefix("model.")
            is_weight = isinstance(value, nn.Parameter) and value.is_floating_point()
            copied = value.detach().clone(memory_format=torch.contiguous_format)
            tensors[name] = nn.Parameter(copied) if is_weight else copied
            attributes[storage_key] = graph.get_attr(name)
        sources.append(attributes[storage_key])

    outputs = _inline_graph(exported.graph_module, sources, graph, tensors)
    assert exported.call_spec.out_spec is not None
    graph.output(tree_unflatten(outputs, exported.call_spec.out_spec))
    recompose_operators(graph)
    for node in graph.nodes:
        _normalize_node(node)
    remove_mutation(graph)
    fold_constants(graph, tensors)
    remove_dead_code(graph)
    for node in graph.nodes:
        node.meta = {}
    return Network(graph, tensors, program.example, program.dynamic_axes, program.size_constraints)


def _inline_graph(
    module: GraphModule, inputs: list[Node], graph: Graph, tensors: dict[str, Any]
) -> Any:
    """Copy the nodes of `module` into `graph`, reading `inputs`, and return its outputs."""
    copies: dict[Node, Any] = dict(
        zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    )
    for node in module.graph.nodes:
        if node.op == "placeholder":
            copies[node].meta.setdefault("val", node.meta.get("val"))
        elif getattr(node.target, "__name__", "") in WRAPPER_OPERATORS:
            body, *operands = (arg for arg in node.args if isinstance(arg, Node))
            inner = getattr(module, str(body.target))
            copies[node] = list(_inline_graph(inner, [copies[x] for x in operands], graph, tensors))
        elif node.target is operator.getitem and isinstance(copies[node.args[0]], list):
            copies[node] = copies[node.args[0]][node.args[1]]
        elif node.op == "get_attr":  # A subgraph, which is kept if control flow uses it.
            name = f"subgraph_{len(tensors)}"
            tensors[name] = getattr(module, node.target)
            copies[node] = graph.get_attr(name)
        elif node.op == "call_function" and get_operator_name(node) not in ASSERTION_OPERATORS:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return torch.fx.map_arg(module.graph.output_node().args[0], copies.__getitem__)


def _normalize_node(node: Node) -> None:
    """Replace an operator that depends on the memory layout, or that has no effect."""
    match get_operator_name(node):
        case "view" | "_unsafe_view" if get_argument(node, "size") is not None:
            node.target = aten.reshape.default  # `view` fails on channels-last tensors.
        case "dropout" | "dropout_" if get_argument(node, "p") == 0:
            node.target, node.args = aten.alias.default, node.args[:1]
