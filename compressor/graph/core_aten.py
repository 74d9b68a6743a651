"""Recompose the core ATen operators of a decomposed program into those that have channel rules."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from compressor.graph.nodes import get_argument, get_operator_name

aten = torch.ops.aten
OperatorCall = tuple[Any, tuple[Any, ...]]
"""An operator and its positional arguments."""


def recompose_operators(graph: Graph) -> None:
    """Rewrite `graph` in place. A call stays decomposed if its auxiliary outputs are used."""
    for node in list(graph.nodes):
        if call := _recompose_single_output(node):
            node.target, node.args, node.kwargs = *call, {}
        elif call := _recompose_first_output(node):
            users = [user for user in node.users if user.users]
            if all(user.target is operator.getitem and user.args[1] == 0 for user in users):
                for user in list(node.users):
                    user.replace_all_uses_with(node)
                    node.meta["val"] = user.meta["val"] if user in users else node.meta["val"]
                    graph.erase_node(user)
                node.target, node.args, node.kwargs = *call, {}


def _get_arguments(node: Node, names: str) -> tuple[Any, ...]:
    return tuple(get_argument(node, name) for name in names.split())


def _recompose_single_output(node: Node) -> OperatorCall | None:
    match get_operator_name(node):
        case "convolution":
            spatial_rank = get_argument(node, "weight").meta["val"].ndim - 2
            common = "input weight bias stride padding"
            if not get_argument(node, "transposed"):
                target = getattr(aten, f"conv{spatial_rank}d").default
                return target, _get_arguments(node, f"{common} dilation groups")
            packet = getattr(aten, f"conv_transpose{spatial_rank}d")
            target = packet.default if spatial_rank == 1 else packet.input
            return target, _get_arguments(node, f"{common} output_padding groups dilation")
        case "addmm" if _get_arguments(node, "beta alpha") == (1, 1):
            bias, x, matrix = _get_arguments(node, "self mat1 mat2")
            weight = _find_transposed_weight(matrix)
            if weight and bias.meta["val"].shape == weight.meta["val"].shape[:1]:
                return aten.linear.default, (x, weight, bias)
        case "mm" if weight := _find_transposed_weight(get_argument(node, "mat2")):
            return aten.linear.default, (node.args[0], weight)
        case "_softmax":
            return aten.softmax.int, _get_arguments(node, "self dim")
        case "_log_softmax":
            return aten.log_softmax.int, _get_arguments(node, "self dim")
        case "_adaptive_avg_pool2d" | "_adaptive_avg_pool3d" as name:
            return getattr(aten, name[1:]).default, _get_arguments(node, "self output_size")
        case "constant_pad_nd":
            x, padding, value = _get_arguments(node, "self pad value")
            return aten.pad.default, (x, padding, "constant", value)
    return None


def _recompose_first_output(node: Node) -> OperatorCall | None:
    match get_operator_name(node):
        case "_native_batch_norm_legit_no_training":
            tensors = _get_arguments(node, "input weight bias running_mean running_var")
            options = _get_arguments(node, "momentum eps")
            return aten.batch_norm.default, (*tensors, False, *options, False)
        case "native_layer_norm":
            names = "input normalized_shape weight bias eps"
            return aten.layer_norm.default, _get_arguments(node, names)
        case "native_group_norm":
            return aten.group_norm.default, _get_arguments(node, "input group weight bias eps")
        case "max_pool2d_with_indices" | "max_pool3d_with_indices" as name:
            target = getattr(aten, name.removesuffix("_with_indices")).default
            names = "self kernel_size stride padding dilation ceil_mode"
            return target, _get_arguments(node, names)
    return None


def _find_transposed_weight(node: Node) -> Node | None:
    """Return the stored matrix of which `node` is the transpose, as `linear` decomposes."""
    if get_operator_name(node) != "permute" or list(get_argument(node, "dims")) != [1, 0]:
        return None
    source = node.all_input_nodes[0]
    return source if source.op == "get_attr" else None
