"""Replace in-place operators by pure ones where no alias observes the mutation."""

import operator
from collections import defaultdict

import torch
from torch.fx import Graph, Node

from compressor.graph.nodes import get_operator_name, get_schema


def is_mutation(node: Node) -> bool:
    """Whether `node` writes to one of its arguments."""
    return get_schema(node) is not None and get_schema(node).is_mutable


def find_storage_owners(graph: Graph) -> dict[Node, Node]:
    """Map each node to the node that allocated the storage of which it may be a view."""
    owners: dict[Node, Node] = {}
    for node in graph.nodes:
        owners[node] = owners[node.args[0]] if _may_alias(node) else node
    return owners


def _may_alias(node: Node) -> bool:
    if node.target is operator.getitem:
        return _may_alias(node.all_input_nodes[0])
    returns = get_schema(node).returns if get_schema(node) else []
    return bool(returns and returns[0].alias_info and isinstance(node.args[0], Node))


def remove_mutation(graph: Graph) -> None:
    """Rewrite `graph` in place. A mutation that an earlier view observes is kept."""
    position = {node: i for i, node in enumerate(graph.nodes)}
    owners = find_storage_owners(graph)
    # For each storage, the last position at which one of its views so far is read.
    last_read: dict[Node, int] = defaultdict(int)
    for node in graph.nodes:
        owner = owners[node]
        if is_mutation(node) and last_read[owner] <= position[node]:
            packet = getattr(torch.ops.aten, get_operator_name(node).removesuffix("_"), None)
            pure = getattr(packet, get_schema(node).overload_name or "default", None)
            if pure is not None and not _would_promote(node):
                node.target = pure
        last_read[owner] = max([last_read[owner], *(position[user] for user in node.users)])


def _would_promote(node: Node) -> bool:
    """Whether the pure operator would return a wider dtype than the mutated tensor's."""
    values = [source.meta.get("val") for source in node.all_input_nodes]
    dtypes = [value.dtype for value in values if isinstance(value, torch.Tensor)]
    return any(torch.promote_types(dtypes[0], dtype) != dtypes[0] for dtype in dtypes)


def remove_dead_code(graph: Graph) -> None:
    """Remove unused nodes, including the random operators that torch.fx would keep."""
    graph.eliminate_dead_code(
        lambda node: node.op in ("placeholder", "output") or is_mutation(node)
    )
