"""Rules for tensor products and attention."""

from collections import defaultdict
from typing import Any

import numpy as np

from compressor.analysis.contractions import (
    CONTRACTION_PARSERS,
    Contraction,
    Label,
    parse_contraction,
)
from compressor.analysis.macs import Dimension
from compressor.analysis.rule_context import RuleContext, register_rule
from compressor.analysis.slots import Axis
from compressor.analysis.trace import Layout


@register_rule(" ".join(CONTRACTION_PARSERS))
def propagate_contraction(op: RuleContext) -> Layout:
    """Tie the axes that share a label. A summed label is prunable only if a weight has it.

    Without a weight, as in `query @ key.mT`, there is no tensor into which a gate could be folded.
    """
    contraction = parse_contraction(op.node, op.trace.shapes)
    occurrences: dict[Label, list[Dimension]] = defaultdict(list)
    for operand, labels in zip(contraction.operands, contraction.operand_labels, strict=True):
        for dim, label in enumerate(labels):
            occurrences[label].append((operand, dim))
    axes = {
        label: op.broadcast([[op.get_layout(x)[dim]] for x, dim in dimensions])[0]
        for label, dimensions in occurrences.items()
    }
    for label, dimensions in occurrences.items():
        if label not in contraction.output_labels:
            _consume_or_freeze(op, contraction, axes, label, dimensions)
        elif len(dimensions) > 1:
            op.set_unit_kind("heads", axes[label])
    layout = [axes[label] for label in contraction.output_labels]
    if contraction.addend:
        return op.broadcast([layout, op.get_layout(contraction.addend)])
    return layout


def _consume_or_freeze(
    op: RuleContext,
    contraction: Contraction,
    axes: dict[Label, Axis],
    label: Label,
    dimensions: list[Dimension],
) -> None:
    """Declare the consumer of the summed `label`, which occurs at the operands' `dimensions`."""
    shapes, channels = op.trace.shapes, axes[label]
    unbroadcast = [(x, dim) for x, dim in dimensions if shapes[x][dim] == len(channels)]
    weights = [(x, dim) for x, dim in unbroadcast if op.is_stored(x)]
    if not weights:
        op.freeze(channels)
        return
    weight, weight_dim = weights[-1]
    weight_labels = contraction.operand_labels[contraction.operands.index(weight)]
    outputs = [axes[x] for x in weight_labels if x in contraction.output_labels]
    for axis in outputs:
        op.set_unit_kind("neurons", axis)

    fields: dict[str, Any] = {}
    sources = [(x, dim) for x, dim in unbroadcast if x is not weight]
    # Scaling the source is equivalent only if this product is its single use in the node.
    arguments = [*contraction.operands, contraction.addend]
    if len(sources) == 1 and arguments.count(source := sources[0][0]) == 1:
        fields = {"source": source, "source_dim": sources[0][1] - len(shapes[source])}
    is_linear_layer = op.name == "addmm" and weight_dim == 0 and op["beta"] == op["alpha"] == 1
    if is_linear_layer and contraction.addend and shapes[contraction.addend] == shapes[weight][1:]:
        fields["bias"] = contraction.addend
    output_axis = np.concatenate([np.empty(0, int), *outputs])
    op.add_consumer(weight, weight_dim, channels, output_axis, **fields)


@register_rule("scaled_dot_product_attention")
def propagate_attention(op: RuleContext) -> Layout:
    """Heads are prunable. The head size is frozen, so the default scale does not change."""
    query, key, value = (op.get_layout(op[name]) for name in ("query", "key", "value"))
    op.freeze(*query[-2:], *key[-2:], *value[-2:])
    key_value_batch = op.broadcast([key[:-2], value[:-2]])
    if op["enable_gqa"]:
        key_value_batch[-1] = key_value_batch[-1].repeat(len(query[-3]) // len(key_value_batch[-1]))
    layouts = [query[:-2], key_value_batch]
    if op["attn_mask"] is not None:
        mask = op.get_layout(op["attn_mask"])
        op.freeze(*mask[-2:])
        layouts.append(mask[:-2])
    batch = op.broadcast(layouts)
    for axis in batch:
        op.set_unit_kind("heads", axis)
    return [*batch, query[-2], value[-1]]
