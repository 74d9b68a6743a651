"""Rules for operators that rearrange dimensions, or create them from a list of sizes."""

import math

import torch

from compressor.analysis.rule_context import RuleContext, UnsupportedArguments, register_rule
from compressor.analysis.trace import Layout


@register_rule("reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
def propagate_reshape(op: RuleContext) -> Layout:
    """Pair the shortest runs of input and output dimensions that have equal element counts.

    Each input run is flattened, then unflattened into its output run. [2, 6, 4] to [2, 3, 8] has
    the pairs ([2], [2]) and ([6, 4], [3, 8]). Dimensions of size 1 belong to no run.
    """
    if 0 in op.output_shape:
        raise UnsupportedArguments("on an empty tensor")
    axes = [axis for axis in op.input_layout if len(axis) > 1]
    sizes = [size for size in op.output_shape if size > 1]
    op.freeze(*(axis for axis in op.input_layout if len(axis) == 1))
    matched: Layout = []
    while axes:
        input_run, output_run = [axes.pop(0)], [sizes.pop(0)]
        while (difference := math.prod(map(len, input_run)) - math.prod(output_run)) != 0:
            if difference > 0:
                output_run.append(sizes.pop(0))
            else:
                input_run.append(axes.pop(0))
        matched += op.slots.unflatten(op.slots.flatten(input_run), output_run)
    layout = [matched.pop(0) if size > 1 else op.allocate_frozen(1) for size in op.output_shape]

    if op.name == "reshape":
        op.bind_sizes("shape", layout)
    elif op.name == "unflatten":
        (dim,) = op.normalize_dims(op["dim"])
        op.bind_sizes("sizes", layout[dim : dim + len(op["sizes"])])
    elif op["other"] is not None:
        op.broadcast([layout, op.get_layout(op["other"])])
    return layout


@register_rule("permute transpose t numpy_T mT movedim moveaxis swapaxes swapdims")
def propagate_permutation(op: RuleContext) -> Layout:
    # Apply the operator to a tensor of shape [0, 1, 2, ...]: the result's shape is the permutation.
    assert callable(op.node.target)
    probe = torch.empty(list(range(len(op.input_layout))), device="meta")
    return [op.input_layout[dim] for dim in op.node.target(probe, *op.node.args[1:]).shape]


@register_rule("expand broadcast_to expand_as")
def propagate_expand(op: RuleContext) -> Layout:
    if op["other"] is not None:
        return op.broadcast([op.input_layout, op.get_layout(op["other"])])
    layout = op.broadcast([op.input_layout, _allocate_output_axes(op)])
    op.bind_sizes("size", layout)
    return layout


@register_rule("zeros ones full empty new_zeros new_ones new_full new_empty")
def propagate_factory(op: RuleContext) -> Layout:
    layout = _allocate_output_axes(op)
    op.bind_sizes("size", layout)
    return layout


def _allocate_output_axes(op: RuleContext) -> Layout:
    """Return unconstrained axes: the output is constant along them, so any cut is valid."""
    return [
        op.slots.allocate(size) if size > 1 else op.allocate_frozen(size)
        for size in op.output_shape
    ]


@register_rule("repeat tile")
def propagate_repeat(op: RuleContext) -> Layout:
    layout = [op.allocate_frozen(1)] * (
        len(op.output_shape) - len(op.input_layout)
    ) + op.input_layout
    copies = [
        op.allocate_frozen(size // len(axis))
        for size, axis in zip(op.output_shape, layout, strict=True)
    ]
    return [op.slots.flatten([n, axis]) for n, axis in zip(copies, layout, strict=True)]


@register_rule("repeat_interleave")
def propagate_repeat_interleave(op: RuleContext) -> Layout:
    if not isinstance(op["repeats"], int) or op["dim"] is None or op["output_size"]:
        raise UnsupportedArguments("with computed counts")
    layout = op.input_layout
    layout[op["dim"]] = layout[op["dim"]].repeat(op["repeats"])
    return layout


@register_rule("channel_shuffle")
def propagate_channel_shuffle(op: RuleContext) -> Layout:
    layout = op.input_layout
    by_group = layout[1].reshape(op["groups"], -1)
    for group in by_group[1:]:
        op.slots.tie(by_group[0], group)
    layout[1] = by_group.T.flatten()
    return layout


@register_rule("sym_size")
def propagate_size_query(op: RuleContext) -> None:
    # A cut would change this value, and `bind_sizes` would then scale it a second time.
    op.freeze(op.input_layout[op["dim"]])
