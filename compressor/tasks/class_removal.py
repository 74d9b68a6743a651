"""`--classes present`: remove classes from one output of a network."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.fx import Node

from compressor.graph.network import Network
from compressor.graph.nodes import (
    VIEW_OPERATORS,
    create_tensor_node,
    get_argument,
    get_operator_name,
    is_exclusive_tensor,
)
from compressor.tasks.task import get_class_axis
from exporters.errors import CheckFailed
from exporters.parity import require_equal
from exporters.signature import name_outputs

INDICES_NAME = "present_classes"
SOFTMAX_OPERATORS = ("softmax", "log_softmax", "_softmax", "_log_softmax")
LAYER_OPERATORS = ("linear", "conv1d", "conv2d", "conv3d")
CLASS_WISE_OPERATORS = (
    *VIEW_OPERATORS,
    *("add", "sub", "mul", "div", "relu", "sigmoid", "tanh", "dropout", "mean", "transpose"),
    *("permute", "adaptive_avg_pool2d", "avg_pool2d", "upsample_bilinear2d", "upsample_nearest2d"),
)
"""Operators that usually keep classes apart. `remove_classes` verifies that they did."""


@torch.no_grad()
def remove_classes(network: Network, output_name: str, kept: Sequence[int]) -> Network:
    """Return a copy of `network` whose output `output_name` has only the classes in `kept`.

    The other classes' rows are removed from the layers that compute them. Where that is not
    possible, as with tied weights, the graph selects the classes from the full output. A final
    softmax is taken over the kept classes.
    """
    with_selection = _insert_selection(network.copy(), output_name, kept)
    sliced = network.copy()
    scores = _find_scores(sliced, output_name)
    if not (weights := _find_class_weights(scores)):
        return with_selection
    try:
        for node in weights:
            owner, _, attribute = str(node.target).rpartition(".")
            weight = sliced.get_tensor(node)
            rows = weight[list(kept)]
            rows = nn.Parameter(rows) if isinstance(weight, nn.Parameter) else rows
            setattr(sliced.body.get_submodule(owner), attribute, rows)
        require_equal(
            with_selection(**network.example), sliced(**network.example), "removed classes"
        )
    except (CheckFailed, RuntimeError, IndexError):  # for example, a reshape names the class count
        return with_selection
    return sliced


def _find_scores(network: Network, output_name: str) -> Node:
    """Return the node of the output, or the input of its softmax."""
    output: Node = name_outputs(network.graph.output_node().args[0])[output_name]
    source = output
    while get_operator_name(source) in ("alias", "clone", "contiguous", "to", "dropout"):
        source = source.all_input_nodes[0]
    return source.all_input_nodes[0] if get_operator_name(source) in SOFTMAX_OPERATORS else output


def _insert_selection(network: Network, output_name: str, kept: Sequence[int]) -> Network:
    scores, graph = _find_scores(network, output_name), network.graph
    axis = get_class_axis(network.infer_shapes()[scores])
    name = f"{INDICES_NAME}_{len(graph.nodes)}"
    network.body.register_buffer(name, torch.tensor(kept))
    with graph.inserting_before(scores.next):
        arguments = scores, axis, create_tensor_node(graph, name)
        selection = graph.call_function(torch.ops.aten.index_select.default, arguments)
    for user in list(scores.users):
        if user.op == "output" or get_operator_name(user) in SOFTMAX_OPERATORS:
            user.replace_input_with(scores, selection)
    network.body.recompile()
    return network


def _find_class_weights(node: Node) -> list[Node] | None:
    """Return the stored tensors whose axis 0 indexes the classes in `node`; None if unknown."""
    operator_name = get_operator_name(node)
    if operator_name in LAYER_OPERATORS:
        weights = [x for name in ("weight", "bias") if (x := get_argument(node, name)) is not None]
        return weights if all(is_exclusive_tensor(weight) for weight in weights) else None
    if operator_name not in CLASS_WISE_OPERATORS:
        return None
    # Other arguments, such as sizes, are not tensors.
    operands = [get_argument(node, name) for name in ("self", "input", "other")]
    operand_weights = [
        _find_class_weights(operand) for operand in operands if isinstance(operand, Node)
    ]
    if None in operand_weights:
        return None
    return list(dict.fromkeys(weight for weights in operand_weights for weight in weights or ()))
