"""Find the residual branches: operands of an addition that can be removed with their subgraph."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Graph, Node

from compressor.analysis.trace import Trace
from compressor.graph.mutation import find_storage_owners, is_mutation
from compressor.graph.nodes import get_argument, get_operator_name


@dataclass(frozen=True)
class Branch:
    """The subgraph `f` in `trunk + f(...)`. Removing it replaces the addition by `trunk`."""

    join: Node
    """The addition node."""
    operand_index: int
    """The index of the branch among the addition's two operands."""
    nodes: frozenset[Node]
    """The nodes, including stored tensors, that only this branch uses."""

    @property
    def output(self) -> Node:
        return self.join.all_input_nodes[self.operand_index]


def find_branches(
    graph: Graph, trace: Trace, matches_keep_pattern: Callable[[Node], bool]
) -> list[Branch]:
    """Return at most one branch for each addition of two activations of equal shape.

    A branch contains at least one consumer, and no model input, mutated tensor or stored tensor
    for which `matches_keep_pattern` is true.
    """
    node_indices = {node: i for i, node in enumerate(graph.nodes)}
    layers = {consumer.node for consumer in trace.consumers}
    owners = find_storage_owners(graph)
    mutated = {owners[node] for node in graph.nodes if is_mutation(node)}
    activations = _find_input_dependent_nodes(graph, trace)
    branches: dict[Node, Branch] = {}
    for node in graph.nodes:
        operands = node.all_input_nodes
        if (
            get_operator_name(node) != "add"
            or len(operands) != 2
            or get_argument(node, "alpha") != 1
        ):
            continue
        if node in mutated or not all(
            x in activations and trace.shapes[x] == trace.shapes[node] for x in operands
        ):
            continue
        candidates = [
            Branch(node, i, _find_exclusive_ancestors(x, node_indices))
            for i, x in enumerate(operands)
        ]
        candidates = [branch for branch in candidates if branch.nodes & layers]
        # The trunk sorts first: it ends in another residual addition, or has fewer layers.
        candidates.sort(
            key=lambda branch: (branch.output not in branches, len(branch.nodes & layers))
        )
        if candidates and not any(
            n.op == "placeholder" or matches_keep_pattern(n) or owners[n] in mutated
            for n in candidates[-1].nodes
        ):
            branches[node] = candidates[-1]
    return list(branches.values())


def _find_input_dependent_nodes(graph: Graph, trace: Trace) -> set[Node]:
    """Return the tensors that depend on the values of the inputs, not only on their sizes."""
    dependent: set[Node] = set()
    for node in graph.nodes:
        is_dependent = any(source in dependent for source in node.all_input_nodes)
        if node.op == "placeholder" or (is_dependent and trace.shapes[node] is not None):
            dependent.add(node)
    return dependent


def _find_exclusive_ancestors(
    branch_output: Node, node_indices: dict[Node, int]
) -> frozenset[Node]:
    """Return `branch_output` and the ancestors whose values only its single user reads."""
    if len(branch_output.users) > 1:
        return frozenset()
    exclusive: set[Node] = set()
    # Reverse topological order: all users of a node are classified before the node itself.
    frontier = [(-node_indices[branch_output], branch_output.name, branch_output)]
    while frontier:
        *_, node = heapq.heappop(frontier)
        if node is branch_output or (node not in exclusive and exclusive.issuperset(node.users)):
            exclusive.add(node)
            for source in node.all_input_nodes:
                heapq.heappush(frontier, (-node_indices[source], source.name, source))
    return frozenset(exclusive)
