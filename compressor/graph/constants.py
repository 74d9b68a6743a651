"""Constant folding: precompute normalized weights, split projections and masks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from compressor.graph.mutation import find_storage_owners, is_mutation
from compressor.graph.network import DROPOUT_OPERATORS
from compressor.graph.nodes import get_operator_name, get_schema
from compressor.graph.operators import evaluate_node


def fold_constants(graph: Graph, tensors: dict[str, Any]) -> None:
    """Replace the nodes that no input affects by new entries of `tensors`, in place.

    Afterwards nearly every layer reads a stored weight, into which gates can be folded.
    """
    constants = _find_constant_nodes(graph, tensors)
    values: dict[Node, Any] = {}
    weights: dict[Node, list[Node]] = {}  # The parameters that each constant depends on.
    with torch.no_grad():
        for node in constants:
            if node.op == "get_attr":
                values[node] = tensors[str(node.target)]
                weights[node] = [node] if isinstance(values[node], nn.Parameter) else []
            else:
                values[node] = evaluate_node(node, values)
                inherited = (w for source in node.all_input_nodes for w in weights[source])
                weights[node] = list(dict.fromkeys(inherited))

    def is_read_at_run_time(node: Node) -> bool:
        return any(user not in values for user in node.users)

    for node in constants:
        value, sources = values[node], weights[node]
        if node.op == "get_attr" or not isinstance(value, Tensor) or not is_read_at_run_time(node):
            continue
        is_larger = value.numel() > sum(values[source].numel() for source in sources)
        if sources and (is_larger or any(map(is_read_at_run_time, sources))):
            continue  # Folding would add parameters, or untie them.
        name = f"{sources[0].target}_{node.name}" if sources else f"constant_{node.name}"
        value = value.clone(memory_format=torch.contiguous_format)
        tensors[name] = nn.Parameter(value) if sources and value.is_floating_point() else value
        with graph.inserting_before(node):
            stored = graph.get_attr(name)
        node.replace_all_uses_with(stored, lambda user: user not in values)

    # Dead-code elimination keeps mutations, but the stored values already include these.
    for node in reversed(constants):
        if not node.users:
            graph.erase_node(node)


def _find_constant_nodes(graph: Graph, tensors: dict[str, Any]) -> list[Node]:
    """Return the nodes, in graph order, that depend on no input, even through a mutation."""
    owners = find_storage_owners(graph)
    written: set[Node] = set()  # Storages that are mutated with a run-time value.
    while True:
        constants: dict[Node, None] = {}
        for node in graph.nodes:
            if owners[node] not in written and _is_constant(node, constants, tensors):
                constants[node] = None
        mutated = {owners[n] for n in graph.nodes if is_mutation(n) and n not in constants}
        if mutated <= written:
            return list(constants)
        written |= mutated


def _is_constant(node: Node, constants: dict[Node, None], tensors: dict[str, Any]) -> bool:
    if node.op == "get_attr":
        return isinstance(tensors[str(node.target)], Tensor)
    if node.op != "call_function" or get_operator_name(node) in DROPOUT_OPERATORS:
        return False
    is_random = get_schema(node) and torch.Tag.nondeterministic_seeded in getattr(
        node.target, "tags", ()
    )
    return not is_random and all(source in constants for source in node.all_input_nodes)
