"""Replace a layer by two layers whose inner width can then be pruned like any other.

A linear layer becomes two linear layers. A k×k convolution becomes a k×1 and a 1×k convolution.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from compressor.graph.network import Network
from compressor.graph.nodes import create_tensor_node, get_argument, get_operator_name, set_argument

INNER_SUFFIX = "_inner"
"""Marks the first factor's node and weight, also in stored graphs. The second keeps its names."""


class Factors(NamedTuple):
    """Two matrices whose product `second @ first` replaces `to_matrix` of a layer's weight."""

    second: Tensor
    """Shape [outputs × kernel width, rank]."""
    first: Tensor
    """Shape [rank, inputs × kernel height]."""

    def truncate(self, rank: int) -> "Factors":
        return Factors(self.second[:, :rank], self.first[:rank])


def to_matrix(weight: Tensor) -> Tensor:
    """Reshape `weight` to [outputs × kernel width, inputs × kernel height]."""
    return weight if weight.ndim == 2 else weight.permute(0, 3, 1, 2).flatten(2).flatten(0, 1)


def from_matrix(matrix: Tensor, shape: torch.Size) -> Tensor:
    """Invert `to_matrix` for a weight of `shape`."""
    if len(shape) == 2:
        return matrix
    outputs, inputs, height, width = shape
    return matrix.reshape(outputs, width, inputs, height).permute(0, 2, 3, 1)


def is_factor(network: Network, weight_name: str) -> bool:
    """Whether the weight is half of a split layer. Unlike node names, this survives an export."""
    return INNER_SUFFIX in weight_name or _get_inner_name(weight_name) in network.get_tensors()


def split_layers(network: Network, factors: dict[str, Factors]) -> Network:
    """Return a network in which each node named in `factors` is two layers."""
    network = network.copy_sharing_weights()
    graph, tensors = network.graph, network.get_tensors()
    for node in [node for node in graph.nodes if node.name in factors]:
        (second, first), name = factors[node.name], str(get_argument(node, "weight").target)
        inner_name = _get_inner_name(name)
        with graph.inserting_before(node):
            operands = (node.args[0], create_tensor_node(graph, inner_name))
            inner = graph.create_node(
                "call_function", node.target, operands, name=node.name + INNER_SUFFIX
            )
        node.update_arg(0, inner)
        if get_operator_name(node) == "conv2d":
            (outputs, inputs, height, width), rank = tensors[name].shape, len(first)
            first = from_matrix(first, torch.Size([rank, inputs, height, 1]))
            second = from_matrix(second, torch.Size([outputs, rank, 1, width]))
            for key, identity in (("stride", 1), ("padding", 0), ("dilation", 1)):
                vertical, horizontal = get_spatial_argument(node, key)
                set_argument(inner, key, [vertical, identity])
                set_argument(node, key, [identity, horizontal])
        for key, factor in ((inner_name, first), (name, second)):
            tensors[key] = nn.Parameter(factor.clone(memory_format=torch.contiguous_format))
    return network.with_graph(graph, tensors)


def get_spatial_argument(convolution: Node, key: str) -> list[int]:
    """Return the stride, padding or dilation `key` as [vertical, horizontal]."""
    return (list(get_argument(convolution, key)) * 2)[:2]


def _get_inner_name(weight_name: str) -> str:
    return f"{weight_name.removesuffix('.weight')}{INNER_SUFFIX}.weight"
