"""Rules for operators that concatenate, split, index or pad tensors."""

import sys

import numpy as np
import torch
from torch.fx import Node

from compressor.analysis.rule_context import RuleContext, UnsupportedArguments, register_rule
from compressor.analysis.trace import CountKept, Layout
from compressor.graph.nodes import is_exclusive_tensor, set_argument


def _replace_axis(layout: Layout, dim: int, *axes: np.ndarray) -> Layout:
    """Return `layout` with dimension `dim` replaced by `axes`, or removed if there are none."""
    return [*layout[:dim], *axes, *layout[dim + 1 :]]


@register_rule("cat concat concatenate")
def propagate_concatenation(op: RuleContext) -> Layout:
    # torch ignores empty 1-D operands, whatever the rank of the others.
    layouts = [
        op.get_layout(x) for x in op["tensors"] if len(op.get_layout(x)) == len(op.output_shape)
    ]
    dim = op["dim"] % len(op.output_shape)
    other_axes = op.broadcast([_replace_axis(layout, dim) for layout in layouts])
    return [
        *other_axes[:dim],
        np.concatenate([layout[dim] for layout in layouts]),
        *other_axes[dim:],
    ]


@register_rule("stack")
def propagate_stack(op: RuleContext) -> Layout:
    layout = op.broadcast([op.get_layout(x) for x in op["tensors"]])
    layout.insert(op["dim"] % len(op.output_shape), op.allocate_frozen(len(op["tensors"])))
    return layout


@register_rule("chunk split split_with_sizes tensor_split unsafe_chunk unsafe_split")
def propagate_split(op: RuleContext) -> list[Layout]:
    (dim,) = op.normalize_dims(op["dim"])
    axis = op.input_layout[dim]
    parts = np.split(axis, np.cumsum([shape[dim] for shape in op.output_shape])[:-1])
    if len(op.node.all_input_nodes) > 1:
        op.freeze(axis)

    def update_arguments(node: Node, count_kept: CountKept) -> None:
        if count_kept(axis) < len(axis):  # the parts may have unequal sizes after the cut
            node.target, node.kwargs = torch.ops.aten.split_with_sizes.default, {}
            node.args = (node.args[0], [count_kept(part) for part in parts], dim)

    op.add_edit(update_arguments)
    return [_replace_axis(op.input_layout, dim, part) for part in parts]


@register_rule("slice narrow")
def propagate_slice(op: RuleContext) -> Layout:
    (dim,) = op.normalize_dims(op["dim"])
    axis = op.input_layout[dim]
    if len(op.node.all_input_nodes) > 1 or op["step"] not in (None, 1):
        op.freeze(axis)
        return _replace_axis(op.input_layout, dim, op.allocate_frozen(op.output_shape[dim]))
    start = slice(op["start"], None).indices(len(axis))[0]
    end = start + op.output_shape[dim]

    def update_arguments(node: Node, count_kept: CountKept) -> None:
        if count_kept(axis) < len(axis):
            node.target, node.kwargs = torch.ops.aten.slice.Tensor, {}
            # An unbounded slice stays unbounded, because the axis may be dynamic.
            stop = count_kept(axis[:end]) if end < len(axis) else sys.maxsize
            node.args = (node.args[0], dim, count_kept(axis[:start]), stop)

    op.add_edit(update_arguments)
    return _replace_axis(op.input_layout, dim, axis[start:end])


@register_rule("select unbind")
def propagate_select(op: RuleContext) -> Layout | list[Layout]:
    (dim,) = op.normalize_dims(op["dim"])
    op.freeze(op.input_layout[dim])
    layout = _replace_axis(op.input_layout, dim)
    return [layout] * len(op.output_shape) if op.name == "unbind" else layout


@register_rule("index index_select")
def propagate_index(op: RuleContext) -> Layout:
    if op.name == "index":
        dims = [dim for dim, x in enumerate(op["indices"]) if x is not None]
        indices = [op["indices"][dim] for dim in dims]
    else:
        dims, indices = op.normalize_dims(op["dim"]), [op["index"]]
    before, after = op.input_layout[: dims[0]], op.input_layout[dims[-1] + 1 :]
    indexed_shape = op.output_shape[len(before) : len(op.output_shape) - len(after)]
    if dims[-1] - dims[0] >= len(dims) or len(indexed_shape) != max(
        len(op.get_layout(x)) for x in indices
    ):
        raise UnsupportedArguments("with a mask or scattered indices")
    op.freeze(*(op.input_layout[dim] for dim in dims))
    if op.name == "index_select" and is_exclusive_tensor(op["index"]) and len(indexed_shape) == 1:
        return [*before, *op.get_layout(op["index"]), *after]  # stored indices are prunable
    op.freeze(*(axis for x in indices for axis in op.get_layout(x)))
    return [*before, *map(op.allocate_frozen, indexed_shape), *after]


@register_rule("unfold")
def propagate_unfold(op: RuleContext) -> Layout:
    (dim,) = op.normalize_dims(op["dimension"])
    op.freeze(op.input_layout[dim])
    return [
        *_replace_axis(op.input_layout, dim, op.allocate_frozen(op.output_shape[dim])),
        op.allocate_frozen(op.output_shape[-1]),
    ]


@register_rule("pad constant_pad_nd")
def propagate_pad(op: RuleContext) -> Layout:
    """Constant padding adds prunable positions, as in a zero-padded residual shortcut."""
    layout, amounts = op.input_layout, op["pad"]
    padding_axes = {}
    for i in range(0, len(amounts), 2):
        dim, pair = -1 - i // 2, amounts[i : i + 2]
        if op["mode"] in (None, "constant") and all(isinstance(n, int) and n >= 0 for n in pair):
            padding_axes[i], padding_axes[i + 1] = map(op.slots.allocate, pair)
            layout[dim] = np.concatenate([padding_axes[i], layout[dim], padding_axes[i + 1]])
        else:
            op.freeze(layout[dim])
            layout[dim] = op.allocate_frozen(op.output_shape[dim])

    def update_arguments(node: Node, count_kept: CountKept) -> None:
        amounts: list[int] = list(node.args[1])  # type: ignore[arg-type]
        set_argument(
            node,
            "pad",
            [
                count_kept(padding_axes[i]) if i in padding_axes else n
                for i, n in enumerate(amounts)
            ],
        )

    op.add_edit(update_arguments)
    return layout
