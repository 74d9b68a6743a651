"""Rules for operators whose output positions correspond to their input positions."""

from compressor.analysis.rule_context import RuleContext, UnsupportedArguments, register_rule
from compressor.analysis.trace import Layout


# This rule also applies to every operator that has `torch.Tag.pointwise`.
@register_rule("""where masked_fill hardswish hardsigmoid hardtanh relu6 leaky_relu elu selu
    celu mish softplus log_sigmoid threshold hardshrink softshrink floor_divide rsub __and__ __or__
    __invert__ multiply divide subtract clip""")
def propagate_pointwise(op: RuleContext) -> Layout:
    if not isinstance(op.output_shape, tuple):
        raise UnsupportedArguments("with several results")
    return op.broadcast([op.get_layout(x) for x in op.node.all_input_nodes if op.is_tensor(x)])


@register_rule("""alias clone contiguous detach to _to_copy type_as lift_fresh_copy dropout
    alpha_dropout feature_dropout feature_alpha_dropout zeros_like ones_like full_like empty_like
    fill""")
def propagate_identity(op: RuleContext) -> Layout:
    return op.input_layout


@register_rule("prelu")
def propagate_prelu(op: RuleContext) -> Layout:
    if op.trace.shapes[op["weight"]].numel() > 1:
        op.tie_vectors(op.input_layout[1], op["weight"])
    return op.input_layout


@register_rule("softmax _softmax log_softmax _log_softmax cumsum cumprod flip roll")
def propagate_along_dim(op: RuleContext) -> Layout:
    """Each output depends on the other positions along `dim`, so that dimension is frozen."""
    dims = op["dims"] if op["dim"] is None else op["dim"]
    op.freeze(*(op.input_layout[dim] for dim in op.normalize_dims(dims)))
    return op.input_layout


@register_rule("tril triu")
def propagate_triangle(op: RuleContext) -> Layout:
    op.freeze(*op.input_layout[-2:])
    return op.input_layout


@register_rule("glu")
def propagate_glu(op: RuleContext) -> Layout:
    layout, dim = op.input_layout, op["dim"]
    values, gates = layout[dim].reshape(2, -1)
    op.slots.tie(values, gates)
    layout[dim] = values
    return layout
