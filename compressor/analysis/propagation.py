"""Compute the layout of every node by applying the operator rules in graph order."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from compressor.analysis import reasons, rules
from compressor.analysis.macs import profile_network
from compressor.analysis.reasons import FrozenCause, FrozenReason
from compressor.analysis.rule_context import RULES, RuleContext, UnsupportedArguments
from compressor.analysis.trace import MacCount, Trace, list_axes
from compressor.graph.mutation import is_mutation
from compressor.graph.network import Network


def propagate_slots(
    network: Network, matches_keep_pattern: Callable[[Node], bool], rules_version: int
) -> Trace:
    """Trace `network`. The stored tensors for which `matches_keep_pattern` is true are frozen."""
    shapes, mac_terms = profile_network(network)
    trace = Trace(shapes, rules_version)
    for node in network.graph.nodes:
        shape, failure = shapes[node], None
        if node.op == "placeholder":
            trace.layouts[node] = _allocate_frozen_layout(trace, shape, reasons.MODEL_INPUT)
        elif node.op == "get_attr" and matches_keep_pattern(node):
            trace.layouts[node] = _allocate_frozen_layout(trace, shape, reasons.KEEP_PATTERN)
        elif node.op == "get_attr":
            trace.layouts[node] = [trace.slots.allocate(size) for size in shape or ()]
        elif node.op == "output":
            _freeze_inputs(trace, node, reasons.MODEL_OUTPUT)
            trace.layouts[node] = None
        elif node.target is operator.getitem:
            trace.layouts[node] = trace.layouts[node.args[0]][node.args[1]]
        elif failure := _apply_rule(trace, node):
            _freeze_inputs(trace, node, failure)
            trace.layouts[node] = _allocate_frozen_layout(trace, shape, failure)
        for term in mac_terms.get(node, ()):
            axes = [] if failure else [trace.layouts[x][dim] for x, dim in term.dimensions]
            trace.mac_counts.append(MacCount(node, term.macs, axes))
    trace.slots.resolve_factorizations()
    return trace


def _apply_rule(trace: Trace, node: Node) -> FrozenReason | None:
    """Record the layout of `node` in `trace`, or return the reason why no rule can."""
    op = RuleContext(node, trace)
    rule = RULES.get(op.name)
    if rule is None and torch.Tag.pointwise in getattr(node.target, "tags", ()):
        rule = rules.pointwise.propagate_pointwise
    if rule is None or is_mutation(node):
        return FrozenReason(FrozenCause.UNSUPPORTED_OPERATOR, f"no rule for {node.target}")
    try:
        layout = rule(op)
        if not _matches_shape(layout, op.output_shape):
            raise ValueError(f"its layout does not match the output shape {op.output_shape}")
    except UnsupportedArguments as error:
        return FrozenReason(FrozenCause.UNSUPPORTED_OPERATOR, f"no rule for {node.target} {error}")
    except Exception as error:  # freezing is correct for any operator, so the run can continue
        description = f"the rule for {node.target} failed with {error!r}"
        return FrozenReason(FrozenCause.RULE_ERROR, description)
    op.commit()
    trace.layouts[node] = layout
    return None


def _matches_shape(layout: Any, shape: Any) -> bool:
    if isinstance(shape, list):
        return len(layout) == len(shape) and all(map(_matches_shape, layout, shape))
    return [len(axis) for axis in layout or ()] == list(shape or ())


def _freeze_inputs(trace: Trace, node: Node, reason: FrozenReason) -> None:
    for axis in list_axes([trace.layouts[source] for source in node.all_input_nodes]):
        trace.slots.freeze(axis, reason)


def _allocate_frozen_layout(trace: Trace, shape: Any, reason: FrozenReason) -> Any:
    if isinstance(shape, list):
        return [_allocate_frozen_layout(trace, part, reason) for part in shape]
    return [trace.slots.allocate_frozen(size, reason) for size in shape or ()]
