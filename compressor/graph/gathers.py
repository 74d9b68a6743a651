"""Make input features prunable, by gathering those that a linear layer reads."""

from collections.abc import Iterable

import torch

from compressor.graph.network import Network
from compressor.graph.nodes import create_tensor_node, get_argument, get_operator_name

GATHER_PREFIX = "features_of_"


def insert_gathers(network: Network, layers: Iterable[str]) -> Network:
    """Return an equal network whose linear nodes named in `layers` read through `index_select`."""
    network, layers = network.copy_sharing_weights(), set(layers)
    graph, tensors = network.graph, network.get_tensors()
    for node in [node for node in graph.nodes if node.name in layers]:
        name = GATHER_PREFIX + node.name
        tensors[name] = torch.arange(network.get_tensor(get_argument(node, "weight")).shape[1])
        with graph.inserting_before(node):
            operands = (node.args[0], 1, create_tensor_node(graph, name))
            node.update_arg(0, graph.call_function(torch.ops.aten.index_select.default, operands))
    return network.with_graph(graph, tensors)


def remove_identity_gathers(network: Network) -> Network:
    """Remove the inserted gathers that still select every feature."""
    if not any(name.startswith(GATHER_PREFIX) for name in network.get_tensors()):
        return network
    network = network.copy_sharing_weights()
    graph, shapes = network.graph, network.infer_shapes()
    for node in [node for node in graph.nodes if get_operator_name(node) == "index_select"]:
        source, index = node.all_input_nodes
        if str(index.target).startswith(GATHER_PREFIX) and shapes[node] == shapes[source]:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
            graph.erase_node(index)
    return network.with_graph(graph, network.get_tensors())
