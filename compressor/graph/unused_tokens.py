"""Skip the computation of tokens that no output reads. The outputs do not change.

A classifier that reads one token needs only that token from its last layer. The pass moves that
selection towards the inputs, through every operator that treats tokens independently.
"""

import sys
from typing import Any

import torch
from torch.fx import Node

from compressor.graph.mutation import is_mutation, remove_dead_code
from compressor.graph.network import DROPOUT_OPERATORS, Network
from compressor.graph.nodes import get_argument, get_operator_name, set_argument

Row = tuple[int, int]
"""A dimension, and the one index along it that is read: 0 or −1."""
IDENTITY_OPERATORS = (*DROPOUT_OPERATORS, "alias", "clone", "contiguous")


def skip_unused_tokens(network: Network) -> Network:
    """Return an equal network that shares the weights, or `network` if nothing can be skipped."""
    result = network.copy_sharing_weights()
    graph, shapes = result.graph, result.infer_shapes()
    if any(map(is_mutation, graph.nodes)):
        return network
    required_rows: dict[Node, dict[Node, Row]] = {}  # For each node, by operand.
    narrowed: dict[Node, Row] = {}
    for node in reversed(graph.nodes):
        # A user that reads only the size requires no single row, so the node is not narrowed.
        rows = {required_rows[user].get(node) for user in node.users}
        row = rows.pop() if len(rows) == 1 else None
        required_rows[node] = _get_operand_rows(node, row, shapes) if row else {}
        if row and required_rows[node]:
            narrowed[node] = row
        required_rows[node] = required_rows[node] or _get_selected_row(node, shapes)
    if not any(get_operator_name(node) == "linear" for node in narrowed):
        return network

    for node, (dim, _) in narrowed.items():
        if get_operator_name(node) == "reshape":
            sizes = [1 if i == dim else size for i, size in enumerate(get_argument(node, "shape"))]
            set_argument(node, "shape", sizes)
        for operand, (operand_dim, index) in required_rows[node].items():
            if operand not in narrowed:
                with graph.inserting_before(node):
                    span = (operand, operand_dim, index, sys.maxsize if index else 1)
                    node.replace_input_with(
                        operand, graph.call_function(torch.ops.aten.slice.Tensor, span)
                    )
    remove_dead_code(graph)
    return result.with_graph(graph, result.get_tensors())


def _get_selected_row(node: Node, shapes: dict[Node, Any]) -> dict[Node, Row]:
    """Return the row of its operand that `node` selects, if it is the first or the last."""
    name = get_operator_name(node)
    if name not in ("select", "slice") or len(node.all_input_nodes) > 1:
        return {}
    source = node.all_input_nodes[0]
    dim = get_argument(node, "dim") % len(shapes[source])
    span = get_argument(node, "start") or 0, get_argument(node, "end") or sys.maxsize
    index = (
        get_argument(node, "index")
        if name == "select"
        else {(0, 1): 0, (-1, sys.maxsize): -1}.get(span)
    )
    return {source: (dim, index)} if index in (0, -1) and shapes[source][dim] > 1 else {}


def _get_operand_rows(node: Node, row: Row, shapes: dict[Node, Any]) -> dict[Node, Row]:
    """Return the row of each operand from which `node` computes `row`; empty if it needs more."""
    (dim, index), name, shape = row, get_operator_name(node), shapes[node]
    if not name or not node.all_input_nodes:
        return {}
    source, trailing_rank = node.all_input_nodes[0], len(shape) - dim

    def map_to_operands(operands: list[Any]) -> dict[Node, Row]:
        ranks = {x: len(shapes[x]) for x in operands if x and isinstance(shapes[x], tuple)}
        operand_dims = {
            x: rank - trailing_rank for x, rank in ranks.items() if rank >= trailing_rank
        }
        return {x: (d, index) for x, d in operand_dims.items() if shapes[x][d] > 1}

    if name in IDENTITY_OPERATORS or torch.Tag.pointwise in node.target.tags:  # type: ignore[union-attr]
        return map_to_operands(node.all_input_nodes)
    if name == "linear" and trailing_rank > 1:
        return {source: row}
    if name in ("layer_norm", "rms_norm") and trailing_rank > len(
        get_argument(node, "normalized_shape")
    ):
        return {source: row}
    if name == "slice" and get_argument(node, "dim") % len(shape) != dim:
        return {source: row}
    if name == "transpose":
        a, b = (get_argument(node, key) % len(shape) for key in ("dim0", "dim1"))
        return {source: ({a: b, b: a}.get(dim, dim), index)}
    if name == "reshape" and shapes[source][: dim + 1] == shape[: dim + 1]:
        return {source: row}
    if name == "scaled_dot_product_attention" and trailing_rank == 2:
        is_query_only = source not in (get_argument(node, "key"), get_argument(node, "value"))
        if is_query_only and not get_argument(node, "is_causal"):
            return map_to_operands([source, get_argument(node, "attn_mask")])
    return {}
