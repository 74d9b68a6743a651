"""Count the multiply-accumulates (MACs) of every node, independently of the channel rules.

An operator in `MAC_FORMULAS` is counted from its shapes, as terms that name the dimensions to which
they are proportional, so that the count can be predicted at any width. Every other operator is
measured while it runs on the example batch. Pointwise arithmetic, norms and pooling count as zero.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.flop_counter import FlopCounterMode

from compressor.analysis.contractions import CONTRACTION_PARSERS, Label, parse_contraction
from compressor.graph.network import Network, ShapeRecorder
from compressor.graph.nodes import get_argument, get_operator_name

Shapes = dict[Node, Any]
Dimension = tuple[Node, int]
"""A tensor and the index of one of its dimensions."""


@dataclass(frozen=True)
class MacTerm:
    """`macs` for the example batch, proportional to the size of each of `dimensions`."""

    macs: int
    dimensions: Sequence[Dimension] = ()


def profile_network(network: Network) -> tuple[Shapes, dict[Node, list[MacTerm]]]:
    """Run the example batch once. Return each node's shape, and the terms of those with MACs."""
    counter = _MacCounter(network.body)
    return counter.run_example(network), counter.terms


class _MacCounter(ShapeRecorder):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.terms: dict[Node, list[MacTerm]] = {}

    def run_node(self, n: Node) -> Any:
        formula, measured_macs = MAC_FORMULAS.get(get_operator_name(n)), 0
        if isinstance(n.target, torch._ops.HigherOrderOperator):
            value, measured_macs = self._run_control_flow(n)
        elif not formula and _may_accumulate(n.target):
            with FlopCounterMode(display=False) as counter:
                value = super().run_node(n)
            measured_macs = counter.get_total_flops() // 2
        else:
            value = super().run_node(n)
        if formula:
            self.terms[n] = list(formula(n, self.shapes))
        elif measured_macs:
            self.terms[n] = [MacTerm(measured_macs)]
        return value

    def _run_control_flow(self, node: Node) -> tuple[Any, int]:
        """Count the more expensive branch of a `cond`, and every executed iteration of a loop."""
        args, _ = self.fetch_args_kwargs_from_env(node)
        subgraphs = [argument for argument in args if isinstance(argument, GraphModule)]
        if node.target is torch.ops.higher_order.cond:
            return super().run_node(node), max(_count_subgraph(g, args[-1]) for g in subgraphs)
        counts: list[int] = []

        def count_call(subgraph: Any, inputs: Sequence[Any]) -> None:
            counts.append(_count_subgraph(subgraph, inputs))

        with ExitStack() as hooks:
            for subgraph in subgraphs:
                hooks.enter_context(subgraph.register_forward_pre_hook(count_call))
            return super().run_node(node), sum(counts)


def _count_subgraph(subgraph: GraphModule, inputs: Sequence[Any]) -> int:
    counter = _MacCounter(subgraph)
    counter.run(*inputs)
    return sum(term.macs for terms in counter.terms.values() for term in terms)


def _may_accumulate(target: Any) -> bool:
    """Return False for the common operators that cannot have MACs, which saves measuring them."""
    is_operator = isinstance(target, torch._ops.OpOverload)
    return is_operator and not target.is_view and torch.Tag.pointwise not in target.tags


def _list_dimensions(shapes: Shapes, node: Node) -> list[Dimension]:
    return [(node, dim) for dim in range(len(shapes[node]))]


def _create_term(shapes: Shapes, dimensions: list[Dimension], factor: int = 1) -> MacTerm:
    return MacTerm(factor * math.prod(shapes[x][dim] for x, dim in dimensions), dimensions)


def _count_weight_products(
    shapes: Shapes, source: Node, weights: Iterable[Node]
) -> Iterator[MacTerm]:
    """Each row of `source`, of shape [..., features], is multiplied by each of `weights`."""
    rows = _list_dimensions(shapes, source)[:-1]
    for weight in weights:
        yield _create_term(shapes, rows + _list_dimensions(shapes, weight))


def _count_linear(node: Node, shapes: Shapes) -> Iterator[MacTerm]:
    return _count_weight_products(shapes, node.all_input_nodes[0], [get_argument(node, "weight")])


def _count_recurrent(node: Node, shapes: Shapes) -> Iterator[MacTerm]:
    """Every time step uses every matrix once: input, hidden and projection weights."""
    names = ("w_ih", "w_hh", "weight0", "weight1")
    parameters = get_argument(node, "params") or [get_argument(node, name) for name in names]
    matrices = [x for x in parameters if x and len(shapes[x]) == 2]
    return _count_weight_products(shapes, node.all_input_nodes[0], matrices)


def _count_convolution(node: Node, shapes: Shapes) -> Iterator[MacTerm]:
    """The weight is applied at every output position or, if transposed, every input position."""
    source, weight = node.all_input_nodes[0], get_argument(node, "weight")
    spatial_rank = len(shapes[weight]) - 2
    positions = shapes[source if "transpose" in get_operator_name(node) else node][-spatial_rank:]
    batch = _list_dimensions(shapes, source)[: -spatial_rank - 1]
    yield _create_term(shapes, batch + _list_dimensions(shapes, weight), math.prod(positions))


def _count_time_major_convolution(node: Node, shapes: Shapes) -> Iterator[MacTerm]:
    return _count_weight_products(shapes, node, [get_argument(node, "weight")])


def _count_attention(node: Node, shapes: Shapes) -> Iterator[MacTerm]:
    query, key, value = (get_argument(node, name) for name in ("query", "key", "value"))
    # The fused kernels return a tuple, and do not broadcast the query.
    batch = _list_dimensions(shapes, query if isinstance(shapes[node], list) else node)[:-2]
    head_sizes = shapes[query][-1] + shapes[value][-1]
    yield _create_term(shapes, [*batch, (query, -2), (key, -2)], head_sizes)


def _count_fused_transformer(node: Node, shapes: Shapes) -> Iterator[MacTerm]:
    """The inference kernels of nn.MultiheadAttention and nn.TransformerEncoderLayer."""
    source = node.all_input_nodes[0]
    names = ("qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2")
    weights = filter(None, (get_argument(node, name) for name in names))
    yield from _count_weight_products(shapes, source, weights)
    yield MacTerm(2 * shapes[source].numel() * shapes[source][-2])


def _count_distances(node: Node, shapes: Shapes) -> Iterator[MacTerm]:
    yield MacTerm(shapes[node].numel() * shapes[node.all_input_nodes[0]][-1])


def _count_trilinear(node: Node, shapes: Shapes) -> Iterator[MacTerm]:
    """The decomposition of `bilinear`: operands [rows, i], [outputs, i, j] and [rows, j]."""
    left_size, right_size = (shapes[get_argument(node, name)][-1] for name in ("i1", "i3"))
    yield MacTerm(shapes[node].numel() * (left_size + 1) * right_size)


def _count_contraction(node: Node, shapes: Shapes) -> Iterator[MacTerm]:
    """Contract the operands in pairs, as torch does: in the order of `path`, or left to right."""
    contraction = parse_contraction(node, shapes)
    dimensions: dict[Label, Dimension] = {}
    for operand, labels in zip(contraction.operands, contraction.operand_labels, strict=True):
        for dim, label in enumerate(labels):
            longest, longest_dim = dimensions.setdefault(label, (operand, dim))
            if shapes[operand][dim] > shapes[longest][longest_dim]:
                dimensions[label] = operand, dim
    if get_operator_name(node) != "einsum":  # cost models expect [..., outputs, inputs]
        dimensions = {label: dimensions[label] for label in contraction.output_labels} | dimensions

    pending = [set(labels) for labels in contraction.operand_labels]
    path = list(get_argument(node, "path") or ())
    while len(pending) > 1:
        first, second = sorted((path.pop(0), path.pop(0))) if path else (0, 1)
        right, left = pending.pop(second), pending.pop(first)
        retained = (left | right) & set(contraction.output_labels).union(*pending)
        summed = (left & right) - retained  # other labels are summed before the multiplication
        if summed or len(contraction.operands) == 2:
            labels_in_term = retained | summed
            yield _create_term(shapes, [d for x, d in dimensions.items() if x in labels_in_term])
        pending.insert(len(pending) if path else 0, retained)


CONVOLUTIONS = tuple(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
RECURRENT_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RECURRENT_CELLS = tuple(f"{name}_cell" for name in RECURRENT_LAYERS)
MAC_FORMULAS: dict[str, Callable[[Node, Shapes], Iterable[MacTerm]]] = {
    "linear": _count_linear,
    **dict.fromkeys(CONVOLUTIONS, _count_convolution),
    **dict.fromkeys(CONTRACTION_PARSERS, _count_contraction),
    **dict.fromkeys(RECURRENT_LAYERS + RECURRENT_CELLS, _count_recurrent),
    "scaled_dot_product_attention": _count_attention,
    # These have no rule, but FlopCounterMode would count them as zero.
    "_scaled_dot_product_flash_attention_for_cpu": _count_attention,
    "_native_multi_head_attention": _count_fused_transformer,
    "_transformer_encoder_layer_fwd": _count_fused_transformer,
    "mkldnn_rnn_layer": _count_recurrent,
    "conv_tbc": _count_time_major_convolution,
    "_trilinear": _count_trilinear,
    "cdist": _count_distances,
    "_cdist_forward": _count_distances,
}
