"""Describe every kind of tensor product in Einstein notation.

One rule and one MAC formula then serve matmul, einsum, tensordot, bilinear and their variants.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from compressor.graph.nodes import get_argument, get_operator_name

Label = Hashable
"""Names a dimension. Broadcast dimensions are labeled by their negative index from the right."""


@dataclass(frozen=True)
class Contraction:
    """The product of `operands`, summed over the labels that are absent from `output_labels`."""

    operands: list[Node]
    operand_labels: list[list[Label]]
    output_labels: list[Label]
    addend: Node | None = None
    """A tensor that is broadcast and added to the product."""


def parse_contraction(node: Node, shapes: dict[Node, Any]) -> Contraction:
    """Describe `node`, whose operator must be in `CONTRACTION_PARSERS`."""
    return CONTRACTION_PARSERS[get_operator_name(node)](node, shapes)


def _list_batch_labels(rank: int) -> list[Label]:
    return list(range(-rank, 0))


def _parse_matmul(node: Node, shapes: dict[Node, Any]) -> Contraction:
    """[..., m, k] @ [..., k, n], where a vector operand has no m or n."""
    *addend, left, right = (argument for argument in node.args if isinstance(argument, Node))
    left_rank, right_rank = len(shapes[left]), len(shapes[right])
    rows, columns = ["m"] * (left_rank > 1), ["n"] * (right_rank > 1)
    labels = [
        [*_list_batch_labels(left_rank - 2), *rows, "k"],
        [*_list_batch_labels(right_rank - 2), "k", *columns],
    ]
    batch = _list_batch_labels(
        len(shapes[node]) - len(rows + columns)
    )  # addbmm sums over the batch
    return Contraction([left, right], labels, [*batch, *rows, *columns], *addend)


def _parse_einsum(node: Node, shapes: dict[Node, Any]) -> Contraction:
    operands = list(get_argument(node, "tensors"))
    inputs, arrow, output = get_argument(node, "equation").replace(" ", "").partition("->")
    if not arrow:
        letters = Counter(filter(str.isalpha, inputs))
        output = "..." + "".join(sorted(x for x, count in letters.items() if count == 1))

    def parse_subscripts(subscripts: str, tensor: Node) -> list[Label]:
        before, _, after = subscripts.partition("...")
        return [*before, *_list_batch_labels(len(shapes[tensor]) - len(before + after)), *after]

    labels = list(map(parse_subscripts, inputs.split(","), operands))
    return Contraction(operands, labels, parse_subscripts(output, node))


def _parse_tensordot(node: Node, shapes: dict[Node, Any]) -> Contraction:
    operands = [get_argument(node, "self"), get_argument(node, "other")]
    labels: list[list[Label]] = [
        [(index, dim) for dim in range(len(shapes[x]))] for index, x in enumerate(operands)
    ]
    if get_operator_name(node) == "inner":
        summed_dims = [(-1, -1)] if all(labels) else []
    else:
        dims = get_argument(node, "dims_self"), get_argument(node, "dims_other")
        summed_dims = list(zip(*dims, strict=True))
    for left_dim, right_dim in summed_dims:
        labels[1][right_dim] = labels[0][left_dim]
    counts = Counter(labels[0] + labels[1])
    return Contraction(operands, labels, [label for label in counts if counts[label] == 1])


def _parse_vecdot(node: Node, shapes: dict[Node, Any]) -> Contraction:
    operands = [get_argument(node, "x"), get_argument(node, "y")]
    output = _list_batch_labels(len(shapes[node]) + 1)
    del output[get_argument(node, "dim")]
    return Contraction(operands, [_list_batch_labels(len(shapes[x])) for x in operands], output)


def _parse_bilinear(node: Node, shapes: dict[Node, Any]) -> Contraction:
    operands = [get_argument(node, name) for name in ("input1", "weight", "input2")]
    batch = _list_batch_labels(len(shapes[node]) - 1)
    labels: list[list[Label]] = [[*batch, "i"], ["o", "i", "j"], [*batch, "j"]]
    return Contraction(operands, labels, [*batch, "o"], get_argument(node, "bias"))


MATMULS = ("matmul", "linalg_matmul", "mm", "bmm", "mv", "dot", "vdot")
FUSED_MATMULS = ("addmm", "baddbmm", "addbmm", "addmv")
CONTRACTION_PARSERS: dict[str, Callable[[Node, dict[Node, Any]], Contraction]] = {
    **dict.fromkeys(MATMULS + FUSED_MATMULS, _parse_matmul),
    "einsum": _parse_einsum,
    "tensordot": _parse_tensordot,
    "inner": _parse_tensordot,
    "linalg_vecdot": _parse_vecdot,
    "bilinear": _parse_bilinear,
}
