"""Rules for normalization layers and reductions."""

from compressor.analysis.rule_context import RuleContext, register_rule
from compressor.analysis.trace import Layout


@register_rule("batch_norm instance_norm")
def propagate_channel_norm(op: RuleContext) -> Layout:
    batch, channels, *spatial_axes = op.input_layout
    op.freeze(batch, *spatial_axes)
    op.tie_vectors(channels, op["weight"], op["bias"], op["running_mean"], op["running_var"])
    return op.input_layout


@register_rule("layer_norm rms_norm")
def propagate_layer_norm(op: RuleContext) -> Layout:
    dims = op.normalize_dims(list(range(-len(op["normalized_shape"]), 0)))
    op.broadcast([op.input_layout, *(op.get_layout(x) for x in (op["weight"], op["bias"]) if x)])
    op.bind_sizes("normalized_shape", op.input_layout[dims[0] :])
    op.add_statistic(dims)
    return op.input_layout


@register_rule("group_norm")
def propagate_group_norm(op: RuleContext) -> Layout:
    _, channels, *spatial_axes = op.input_layout
    op.freeze(*spatial_axes)
    op.tie_vectors(channels, op["weight"], op["bias"])
    groups, _ = op.slots.unflatten(channels, [op["num_groups"], len(channels) // op["num_groups"]])
    op.bind_size("num_groups", groups)
    op.add_statistic([1])
    return op.input_layout


@register_rule("mean sum nansum")
def propagate_sum(op: RuleContext) -> Layout:
    op.add_statistic(op.normalize_dims(op["dim"]))
    return _get_reduced_layout(op)


@register_rule("var std var_mean std_mean")
def propagate_variance(op: RuleContext) -> Layout | list[Layout]:
    if (correction := op["correction"] or 0) > 1:
        # The divisor is the element count minus `correction`, and must stay positive.
        dims = op.normalize_dims(op["dim"])
        op.freeze(*(op.input_layout[dim][: int(correction)] for dim in dims))
    layout = propagate_sum(op)
    return [layout, layout] if op.name.endswith("_mean") else layout


@register_rule("linalg_vector_norm linalg_norm norm")
def propagate_vector_norm(op: RuleContext) -> Layout:
    order = op["p"] if op.name == "norm" else op["ord"]
    if isinstance(order, int | float) and order < 0:  # a masked zero would dominate the result
        return propagate_unmaskable_reduction(op)
    return propagate_sum(op)


@register_rule("prod amax amin logsumexp any all argmax argmin")
def propagate_unmaskable_reduction(op: RuleContext) -> Layout:
    """A zero in place of a closed channel would change the result, so the dimension is frozen."""
    op.freeze(*(op.input_layout[dim] for dim in op.normalize_dims(op["dim"])))
    return _get_reduced_layout(op)


@register_rule("max min")
def propagate_extremum(op: RuleContext) -> Layout | list[Layout]:
    """The overloads are pointwise, a full reduction, and a reduction that also returns indices."""
    if op["other"] is not None:
        return op.broadcast([op.input_layout, op.get_layout(op["other"])])
    layout = propagate_unmaskable_reduction(op)
    return layout if op["dim"] is None else [layout, layout]


def _get_reduced_layout(op: RuleContext) -> Layout:
    dims = op.normalize_dims(op["dim"])
    if op["keepdim"]:
        return [
            op.allocate_frozen(1) if dim in dims else axis
            for dim, axis in enumerate(op.input_layout)
        ]
    return [axis for dim, axis in enumerate(op.input_layout) if dim not in dims]
