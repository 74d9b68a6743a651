"""Rules for linear, convolution and embedding layers."""

from compressor.analysis.macs import CONVOLUTIONS
from compressor.analysis.rule_context import RuleContext, UnsupportedArguments, register_rule
from compressor.analysis.slots import Axis
from compressor.analysis.trace import Layout

MIN_GROUPS_FOR_GROUP_PRUNING = 4
"""From this group count on, whole groups are removed, which keeps each group's width aligned."""


@register_rule("linear")
def propagate_linear(op: RuleContext) -> Layout:
    *rows, inputs = op.input_layout
    weight = op.get_layout(op["weight"])
    if len(weight) != 2:
        raise UnsupportedArguments("with a vector as its weight")
    outputs = weight[0]
    op.add_consumer(op["weight"], 1, inputs, outputs, source=op.input_node, bias=op["bias"])
    op.tie_vectors(outputs, op["bias"])
    op.set_unit_kind("neurons", outputs)
    return [*rows, outputs]


@register_rule(" ".join(CONVOLUTIONS))
def propagate_convolution(op: RuleContext) -> Layout:
    """Weights are [outputs, inputs / groups, ...]; transposed, [inputs, outputs / groups, ...]."""
    weight, is_transposed = op.get_layout(op["weight"]), "transpose" in op.name
    if len(op.input_layout) != len(weight):
        raise UnsupportedArguments("without a batch axis")
    if not isinstance(op["groups"], int):
        raise UnsupportedArguments("with a computed number of groups")
    batch, inputs, *spatial_axes = op.input_layout
    op.freeze(*spatial_axes, *weight[2:])
    if op["groups"] == 1:
        input_dim, outputs = (0, weight[1]) if is_transposed else (1, weight[0])
        fields = {"source": op.input_node, "source_dim": 1, "bias": op["bias"]}
        op.add_consumer(op["weight"], input_dim, inputs, outputs, **fields)
    else:
        outputs = _propagate_groups(op, inputs, weight, is_transposed)
    op.tie_vectors(outputs, op["bias"])
    op.set_unit_kind("channels", outputs)
    return [batch, outputs, *map(op.allocate_frozen, op.output_shape[2:])]


def _propagate_groups(op: RuleContext, inputs: Axis, weight: Layout, is_transposed: bool) -> Axis:
    """Return the output channels of a grouped convolution.

    Groups must keep equal widths, so a cut removes whole groups or the same positions in every
    group. A depthwise convolution has one input per group, and so passes its channels through.
    """
    group_count = op["groups"]
    prefer_groups = group_count >= MIN_GROUPS_FOR_GROUP_PRUNING

    def split_groups(axis: Axis) -> list[Axis]:
        return op.slots.unflatten(axis, [group_count, len(axis) // group_count], prefer_groups)

    groups, group_inputs = split_groups(inputs)
    outputs = op.slots.allocate(op.output_shape[1]) if is_transposed else weight[0]
    output_groups, group_outputs = split_groups(outputs)
    op.slots.tie(groups, output_groups)
    if is_transposed:
        op.slots.tie(inputs, weight[0])
        op.slots.tie(group_outputs, weight[1])
        if op.trace.rules_version == 1:
            op.freeze(group_inputs, group_outputs)
        elif prefer_groups or len(group_inputs) == 1:
            op.freeze(group_inputs)  # whole groups pass through, and the next layer gates them
        else:
            op.add_consumer(op["weight"], 0, inputs, outputs)
    else:
        op.add_consumer(op["weight"], 1, group_inputs, outputs)
    op.bind_size("groups", groups)
    return outputs


@register_rule("embedding")
def propagate_embedding(op: RuleContext) -> Layout:
    rows, columns = op.get_layout(op["weight"])
    op.freeze(rows)
    return [*op.get_layout(op["indices"]), columns]
