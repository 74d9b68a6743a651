"""Remove closed units from a network, and verify the result against the gated network."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from compressor.analysis.slots import Axis
from compressor.analysis.units import Analysis
from compressor.gates.gated import GatedNetwork, broadcast_along, gather_unit_values
from compressor.graph.mutation import remove_dead_code
from compressor.graph.network import Network
from compressor.transforms.fold import plan_folds
from exporters.errors import CheckFailed, summarize_error
from exporters.parity import require_equal
from exporters.signature import Inputs


@torch.no_grad()
def cut_network(
    analysis: Analysis, z: Tensor, refitted: dict[str, Tensor] | None = None
) -> Network:
    """Return a new network that computes what the analyzed one does with the gates `z`.

    `z` has shape [unit count], with 0 for a closed unit. Open gates are multiplied into the
    weights, closed positions are removed from every stored tensor, closed branches are bypassed,
    and the rules' edits update size arguments. `refitted` replaces stored tensors by name, at
    their uncut shapes.
    """
    network = analysis.network
    is_open = np.append(z.numpy() > 0, True)  # FROZEN indexes the extra last entry

    def get_keep_mask(axis: Axis) -> np.ndarray:
        return is_open[analysis.get_units(axis)]

    tensors = network.get_tensors() | (refitted or {})
    for weight, dim, units in plan_folds(analysis).scales:
        tensor = tensors[str(weight.target)]
        gates = gather_unit_values(z, units)
        tensors[str(weight.target)] = tensor * (
            broadcast_along(gates, dim, tensor) if tensor.ndim else gates[0]
        )
    for node in network.graph.find_nodes(op="get_attr"):
        if isinstance(tensor := tensors[str(node.target)], Tensor):
            for dim, axis in enumerate(analysis.trace.layouts[node]):
                if not (mask := get_keep_mask(axis)).all():
                    tensor = tensor.index_select(dim, torch.from_numpy(np.flatnonzero(mask)))
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            is_weight = isinstance(network.get_tensor(node), nn.Parameter)
            tensors[str(node.target)] = nn.Parameter(tensor) if is_weight else tensor

    graph, copies = Graph(), dict[Node, Node]()
    closed_branches = {b.join: b for unit, b in analysis.branches.items() if not is_open[unit]}
    for node in network.graph.nodes:
        if node in closed_branches:
            copies[node] = copies[node.all_input_nodes[1 - closed_branches[node].operand_index]]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    for node, edits in analysis.trace.edits.items():
        for edit in edits:
            edit(copies[node], lambda axis: int(get_keep_mask(axis).sum()))
    remove_dead_code(graph)
    return network.with_graph(graph, tensors)


@torch.no_grad()
def check_cut(analysis: Analysis, z: Tensor, pruned: Network, inputs: Inputs) -> float:
    """Return the relative error of `pruned` against the network gated by `z`, on `inputs`.

    Raises CheckFailed if it exceeds the parity tolerance.
    """
    expected = GatedNetwork(analysis)(inputs, z, plan_folds(analysis).rounded_nodes)
    try:
        actual = pruned(**inputs)
    except RuntimeError as error:
        raise CheckFailed(f"gated = cut failed: {summarize_error(error)}") from error
    return require_equal(expected, actual, "gated = cut")
