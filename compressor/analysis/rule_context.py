"""The interface between an operator rule and the analysis, and the registry of rules.

A rule receives a `RuleContext` and returns the layout of the operator's output. It ties the slots
that must be removed together, freezes those that cannot be removed, declares where a weight
consumes channels, and registers edits for arguments that contain sizes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from compressor.analysis.reasons import FrozenCause, FrozenReason
from compressor.analysis.slots import Axis
from compressor.analysis.trace import (
    ArgumentEdit,
    ChannelStatistic,
    Consumer,
    CountKept,
    Layout,
    Trace,
)
from compressor.graph.nodes import get_argument, get_operator_name, set_argument


class UnsupportedArguments(Exception):
    """A rule does not cover these arguments. The message completes "no rule for OPERATOR"."""


class RuleContext:
    """One node, as seen by its rule. `op["name"]` reads an argument by its ATen schema name.

    Consumers, statistics and edits are buffered until `commit`, so a rule that fails leaves none.
    """

    def __init__(self, node: Node, trace: Trace) -> None:
        self.node, self.trace, self.slots = node, trace, trace.slots
        self.name = get_operator_name(node)
        self.output_shape = trace.shapes[node]
        self._consumers: list[Consumer] = []
        self._statistics: list[ChannelStatistic] = []
        self._edits: list[ArgumentEdit] = []

    def __getitem__(self, name: str) -> Any:
        return get_argument(self.node, name)

    @property
    def input_node(self) -> Any:
        """The operator's first argument."""
        return self.node.args[0]

    @property
    def input_layout(self) -> Layout:
        return self.get_layout(self.input_node)

    def get_layout(self, node: Node) -> Layout:
        """Return the layout of `node`, as a new list that the rule may modify."""
        return list(self.trace.layouts[node])

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Node) and isinstance(self.trace.shapes[value], tuple)

    def is_stored(self, node: Node) -> bool:
        """Return whether `node` is a stored tensor, or is computed from one alone."""
        sources = node.all_input_nodes
        if get_operator_name(node) in ("expand", "repeat"):  # the batch size is another input
            sources = sources[:1]
        return node.op == "get_attr" or (len(sources) == 1 and self.is_stored(sources[0]))

    def normalize_dims(self, dims: Any) -> list[int]:
        """Convert a `dim` argument to non-negative input dimensions. None selects all."""
        rank = len(self.input_layout)
        listed = [dims] if isinstance(dims, int) else dims or range(rank)
        return [dim % rank for dim in listed] if rank else []

    def allocate_frozen(self, size: int) -> Axis:
        """Return an output axis whose size the operator determines."""
        reason = FrozenReason(FrozenCause.OPERATOR_CONSTRAINT, f"{self.name} fixes its size")
        return self.slots.allocate_frozen(size, reason)

    def freeze(self, *axes: Axis) -> None:
        """Freeze `axes`, because removing a position would change the operator's other results."""
        description = f"{self.name} depends on its positions"
        for axis in axes:
            self.slots.freeze(axis, FrozenReason(FrozenCause.OPERATOR_CONSTRAINT, description))

    def tie_vectors(self, axis: Axis, *vectors: Node | None) -> None:
        """Tie optional per-channel tensors, such as biases, to `axis`."""
        for vector in filter(None, vectors):
            self.slots.tie(axis, self.slots.flatten(self.get_layout(vector)))

    def broadcast(self, layouts: list[Layout]) -> Layout:
        """Return the broadcast of `layouts`, tying their corresponding axes of equal size."""
        result = []
        for dim in range(-max(map(len, layouts)), 0):
            axes = [layout[dim] for layout in layouts if len(layout) >= -dim]
            longest = max(axes, key=len)
            for axis in axes:
                if len(axis) == len(longest):
                    self.slots.tie(longest, axis)
                else:
                    self.freeze(axis)
            result.append(longest)
        return result

    def add_consumer(
        self, weight: Node, dim: int, channels: Axis, output_axis: Axis, **fields: Any
    ) -> None:
        """Declare that dimension `dim` of `weight` sums over `channels`, and tie the two.

        `fields` are the optional fields of `Consumer`.
        """
        self.slots.tie(channels, self.get_layout(weight)[dim])
        ordinal = sum(consumer.weight is weight for consumer in self._consumers)
        self._consumers.append(
            Consumer(self.node, weight, dim, output_axis, ordinal=ordinal, **fields)
        )

    def add_statistic(self, dims: list[int]) -> None:
        """Declare a reduction over `dims` that `gates/masked.py` can restrict to open channels."""
        self._statistics.append(ChannelStatistic(self.node, dims))

    def set_unit_kind(self, kind: str, axis: Axis) -> None:
        """Set the name that reports use for the units along `axis`."""
        self.trace.axes_by_kind[kind].append(axis)

    def add_edit(self, edit: ArgumentEdit) -> None:
        self._edits.append(edit)

    def bind_size(self, name: str, axis: Axis) -> None:
        """Declare that the integer argument `name` is the size of `axis`."""
        self.add_edit(lambda node, count_kept: set_argument(node, name, count_kept(axis)))

    def bind_sizes(self, name: str, axes: list[Axis]) -> None:
        """Declare that the argument `name` lists the sizes of `axes`, as integers, -1 or nodes."""

        def update_sizes(node: Node, count_kept: CountKept) -> None:
            sizes = list(get_argument(node, name))
            for i, axis in enumerate(axes):
                if isinstance(sizes[i], Node):
                    sizes[i] = _scale_size(sizes[i], count_kept(axis), len(axis), before=node)
                elif sizes[i] != -1:
                    sizes[i] = count_kept(axis)
            set_argument(node, name, sizes)

        self.add_edit(update_sizes)

    def commit(self) -> None:
        """Add the buffered declarations to the trace."""
        self.trace.consumers += self._consumers
        self.trace.statistics += self._statistics
        self.trace.edits[self.node] = self._edits


def _scale_size(size: Node, kept_count: int, total_count: int, before: Node) -> Node:
    """Insert nodes that compute `size * kept_count // total_count`."""
    if kept_count == total_count:
        return size
    divisor = math.gcd(kept_count, total_count)
    with before.graph.inserting_before(before):
        product = before.graph.call_function(operator.mul, (size, kept_count // divisor))
        return before.graph.call_function(operator.floordiv, (product, total_count // divisor))


Rule = Callable[[RuleContext], Any]
RULES: dict[str, Rule] = {}


def register_rule(operator_names: str) -> Callable[[Rule], Rule]:
    """Register a rule for all overloads of the whitespace-separated ATen `operator_names`."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operator_names.split(), rule))
        return rule

    return register
