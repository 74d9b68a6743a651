"""Plan how fractional gates are multiplied into stored tensors, so that no gate node remains."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from torch.fx import Node

from compressor.analysis.units import Analysis
from compressor.graph.network import DROPOUT_OPERATORS
from compressor.graph.nodes import (
    VIEW_OPERATORS,
    get_argument,
    get_operator_name,
    is_exclusive_tensor,
)

# f(zx) = z f(x) for z > 0, so a branch's gate can be moved from their output to their input.
HOMOGENEOUS_OPERATORS = {
    *VIEW_OPERATORS,
    *DROPOUT_OPERATORS,
    "permute",
    "transpose",
    "slice",
    "roll",
    "relu",
    "leaky_relu",
}
NORM_OPERATORS = ("batch_norm", "layer_norm", "group_norm", "rms_norm")
AFFINE_OPERATORS = {*NORM_OPERATORS, "linear", "conv1d", "conv2d", "conv3d"}


@dataclass(frozen=True)
class FoldPlan:
    scales: list[tuple[Node, int, np.ndarray]]
    """A stored tensor, a dimension, and the unit whose gate scales each slice along it."""
    rounded_nodes: frozenset[Node]
    """Nodes whose open gates are rounded to 1, because no stored tensor can absorb them."""


def plan_folds(analysis: Analysis) -> FoldPlan:
    """Decide which stored tensors absorb the gates of each consumer and each branch."""
    consumed_dims: dict[Node, dict[Node, list[int]]] = defaultdict(lambda: defaultdict(list))
    for consumer in analysis.trace.consumers:
        consumed_dims[consumer.weight][consumer.node].append(consumer.weight_dim)
    foldable = {weight for weight, uses in consumed_dims.items() if _is_foldable(weight, uses)}
    while True:  # rounding applies to all weights of a node, and so to their other users too
        rounded_nodes = {c.node for c in analysis.trace.consumers if c.weight not in foldable}
        conflicts = {weight for weight in foldable if not rounded_nodes.isdisjoint(weight.users)}
        if not conflicts:
            break
        foldable -= conflicts

    scales = [
        (weight, dim, analysis.get_units_along(weight, dim))
        for weight, uses in consumed_dims.items()
        if weight in foldable
        for dim in next(iter(uses.values()))
    ]
    for unit, branch in analysis.branches.items():
        if weights := _find_scaling_tensors(branch.output):
            scales += [(weight, 0, np.array([unit])) for weight in weights]
        else:
            rounded_nodes.add(branch.join)
    return FoldPlan(scales, frozenset(rounded_nodes))


def _is_foldable(weight: Node, dims_by_user: dict[Node, list[int]]) -> bool:
    """Return whether `weight` is stored and all its users gate it along the same dimensions.

    The steps of an unrolled loop do. An embedding table that is also the output layer does not.
    """
    first, *others = dims_by_user.values()
    is_only_consumed = weight.op == "get_attr" and len(dims_by_user) == len(weight.users)
    return is_only_consumed and len(set(first)) == len(first) and all(x == first for x in others)


def _find_scaling_tensors(node: Node) -> list[Node]:
    """Return stored tensors that, all scaled by z, scale `node` by z and affect nothing else."""
    name = get_operator_name(node)
    if len(node.users) > 1:
        return []
    if name in HOMOGENEOUS_OPERATORS:
        return _find_scaling_tensors(node.all_input_nodes[0])
    if name == "mul" and node.args[0] is not node.args[1]:  # scale either factor
        return next(filter(None, map(_find_scaling_tensors, node.all_input_nodes)), [])
    if node.op == "get_attr":
        return [node]
    if name in AFFINE_OPERATORS:
        weight, bias = get_argument(node, "weight"), get_argument(node, "bias")
    elif name == "addmm":
        weight, bias = get_argument(node, "mat2"), get_argument(node, "self")
    else:
        return []
    tensors = [x for x in (weight, bias) if x]
    return tensors if weight and all(map(is_exclusive_tensor, tensors)) else []
