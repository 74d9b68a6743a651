"""Run a network with a value z for each unit, or for each example and unit.

Gates act where a channel is consumed, so no bias or norm in between can leak a constant.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from compressor.analysis.trace import ChannelStatistic, Consumer
from compressor.analysis.units import FROZEN, Analysis
from compressor.gates.batch_axes import BatchAxis, find_batch_axes
from compressor.gates.masked import compute_masked_statistic
from compressor.graph.network import NodeValues, Override
from compressor.graph.nodes import get_argument, get_operator_name
from compressor.graph.operators import evaluate_node
from exporters.signature import Inputs

MIN_OPEN_GATE = 0.05


def broadcast_along(values: Tensor, dim: int, like: Tensor) -> Tensor:
    """Reshape the vector `values` to broadcast along dimension `dim` of `like`."""
    shape = [1] * like.ndim
    shape[dim] = -1
    return values.to(like).reshape(shape)


def gather_unit_values(z: Tensor, units: np.ndarray) -> Tensor:
    """Index the last dimension of `z` with the unit of each position; frozen positions get 1."""
    return torch.nn.functional.pad(z, (0, 1), value=1)[..., torch.from_numpy(units)]


def restrict_gates(z: Tensor, is_open: Tensor) -> Tensor:
    """Zero `z` outside `is_open`. A unit reopened to fill a block gets at least MIN_OPEN_GATE."""
    return z.clamp_min(MIN_OPEN_GATE) * is_open


class GatedNetwork:
    """Runs `analysis.network` with gates `z` of shape [units] or [examples, units].

    After the first call on a device, a call copies nothing between that device and the host.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.gate_count = analysis, analysis.unit_count
        self.consumers: dict[Node, list[tuple[Consumer, np.ndarray]]] = defaultdict(list)
        for consumer in analysis.trace.consumers:
            units = analysis.get_units_along(consumer.weight, consumer.weight_dim)
            if (units != FROZEN).any():
                self.consumers[consumer.node].append((consumer, units))
        self.statistics = [
            (statistic, reduced_units)
            for statistic in analysis.trace.statistics
            if (reduced_units := self._find_reduced_units(statistic))
        ]
        consumed = [units for pairs in self.consumers.values() for _, units in pairs]
        reduced = [units for _, by_dim in self.statistics for units in by_dim.values()]
        branches = [np.array([unit]) for unit in analysis.branches]
        self._gate_axes = UnitAxes(consumed + branches, self.gate_count)
        self._reduced_axes = UnitAxes(reduced, self.gate_count)
        self._varies_by_example: Tensor | None = None
        self.set_gated_features({})

    def set_gated_features(self, dims: dict[str, int]) -> None:
        """Also gate the recorded values of these nodes, along their channel dimensions `dims`.

        A loss on them is one more consumer; if it were not gated, closing a channel that it reads
        would appear to be free.
        """
        nodes = {node.name: node for node in self.analysis.network.graph.nodes}
        self._features = [(nodes[name], dim) for name, dim in dims.items()]
        axes = [self.analysis.get_units_along(node, dim) for node, dim in self._features]
        self._feature_axes = UnitAxes(axes, self.gate_count)

    def __call__(
        self,
        inputs: Inputs,
        z: Tensor,
        rounded_nodes: frozenset[Node] = frozenset(),
        recorded_values: NodeValues | None = None,
    ) -> Any:
        """At the nodes in `rounded_nodes`, where surgery cannot fold a gate, `z` is rounded up."""
        z = z.to(next(iter(inputs.values())).device)
        axes, masks = self._gate_axes.gather(z), self._reduced_axes.gather(z.detach() > 0)

        def get_next_gates(node: Node) -> Tensor:
            return next(axes).ceil() if node in rounded_nodes else next(axes)

        overrides: dict[Node, Override] = {}
        for node, pairs in self.consumers.items():
            overrides[node] = partial(self._run_consumer, [get_next_gates(node) for _ in pairs])
        for statistic, reduced_units in self.statistics:
            is_open = {dim: next(masks) for dim in reduced_units}
            overrides[statistic.node] = partial(self._run_statistic, statistic, is_open)
        for branch in self.analysis.branches.values():
            gate = get_next_gates(branch.join)
            if gate.ndim == 1 and _is_scalable_batch_norm(branch.output):
                overrides[branch.output] = partial(_run_scaled_batch_norm, gate)
            else:
                overrides[branch.join] = partial(self._run_branch_join, branch.output, gate)
        output = self.analysis.network.run(inputs, overrides, recorded_values)
        for (node, dim), gates in zip(self._features, self._feature_axes.gather(z), strict=True):
            if recorded_values and (x := recorded_values.get(node.name)) is not None:
                recorded_values[node.name] = x * self._broadcast_gates(gates, node, dim, x)
        return output

    def sample_noise(self, example_count: int, device: torch.device | None = None) -> Tensor:
        """Return uniform noise [examples, units]. Units that gate only weights share a sample."""
        u = torch.rand(example_count, self.gate_count, device=device)
        if self._varies_by_example is None:
            self._varies_by_example = torch.ones(self.gate_count + 1, dtype=torch.bool)
            for node, units in self._list_gated_activations():
                self._varies_by_example[units] &= node in self._batch_axes
        self._varies_by_example = self._varies_by_example.to(u.device)
        return torch.where(self._varies_by_example[:-1], u, u[0])

    def sum_gated_weights(self, transform: Callable[[Tensor], Tensor]) -> Tensor:
        """Sum the element-wise `transform` over the weights under each gate; shape [units]."""
        network, sums = self.analysis.network, []
        zero = next(network.parameters()).new_zeros(1)
        for consumer, units in (pair for pairs in self.consumers.values() for pair in pairs):
            if consumer.weight.op == "get_attr":
                values = transform(network.get_tensor(consumer.weight))
                sums.append(values.movedim(consumer.weight_dim, 0).reshape(len(units), -1).sum(1))
            else:
                sums.append(zero.expand(len(units)))
        for branch in self.analysis.branches.values():
            weights = filter(branch.nodes.__contains__, self.analysis.list_weights())
            sums.append(sum((transform(network.get_tensor(w)).sum() for w in weights), zero))
        return self._gate_axes.sum_by_unit(sums)

    @cached_property
    def _batch_axes(self) -> dict[Node, BatchAxis]:
        nodes = {node for node, _ in self._list_gated_activations() if node}
        with self.analysis.network.use_eval_mode():
            return find_batch_axes(self.analysis, nodes)

    def _list_gated_activations(self) -> list[tuple[Node | None, np.ndarray]]:
        """Return each gated tensor with its units. None stands for a weight without an input."""
        sites = [(c.source, units) for pairs in self.consumers.values() for c, units in pairs]
        sites += [(b.output, np.array([unit])) for unit, b in self.analysis.branches.items()]
        sites += [(x, self.analysis.get_units_along(x, dim)) for x, dim in self._features]
        for statistic, by_dim in self.statistics:
            sites += [(statistic.node.all_input_nodes[0], units) for units in by_dim.values()]
        return sites

    def _broadcast_gates(self, gates: Tensor, node: Node, dim: int | None, like: Tensor) -> Tensor:
        if gates.ndim == 2 and (axis := self._batch_axes.get(node)):
            return axis.broadcast_gates(gates, dim, like)
        return broadcast_along(gates[0] if gates.ndim == 2 else gates, dim or 0, like)

    def _run_consumer(self, axes: list[Tensor], node: Node, values: dict[Node, Any]) -> Any:
        for (consumer, _), gates in zip(self.consumers[node], axes, strict=True):
            # Scaling the weight is equivalent to scaling the activation; use the smaller one.
            target, dim, source = consumer.weight, consumer.weight_dim, consumer.source
            if source and (gates.ndim == 2 or values[source].numel() < values[target].numel()):
                target, dim = source, consumer.source_dim
            x = values[target]
            values[target] = x * self._broadcast_gates(gates, target, dim, x)
        return evaluate_node(node, values)

    def _run_branch_join(
        self, branch_output: Node, gate: Tensor, node: Node, values: dict[Node, Any]
    ) -> Tensor:
        x = values[branch_output]
        return evaluate_node(
            node, values | {branch_output: x * self._broadcast_gates(gate, branch_output, None, x)}
        )

    def _find_reduced_units(self, statistic: ChannelStatistic) -> dict[int, np.ndarray]:
        source = statistic.node.all_input_nodes[0]
        by_dim = {dim: self.analysis.get_units_along(source, dim) for dim in statistic.dims}
        return {dim: units for dim, units in by_dim.items() if (units != FROZEN).any()}

    def _run_statistic(
        self,
        statistic: ChannelStatistic,
        is_open: dict[int, Tensor],
        node: Node,
        values: dict[Node, Any],
    ) -> Tensor:
        source = node.all_input_nodes[0]
        masks = (self._broadcast_gates(m, source, d, values[source]) for d, m in is_open.items())
        return compute_masked_statistic(node, values, reduce(torch.mul, masks), statistic.dims)


class UnitAxes:
    """Maps between values for each unit and values along many axes, in a single index operation.

    Each of `axes` holds the unit of each position, or FROZEN.
    """

    def __init__(self, axes: list[np.ndarray], unit_count: int) -> None:
        units = np.concatenate([*axes, np.zeros(0, np.int64)])
        self.sizes, self.unit_count = [len(axis) for axis in axes], unit_count
        self._indices = torch.from_numpy(np.where(units == FROZEN, unit_count, units))

    def gather(self, z: Tensor) -> Iterator[Tensor]:
        """Yield the last dimension of `z` along each axis; frozen positions get 1."""
        self._indices = self._indices.to(z.device)
        padded = torch.nn.functional.pad(z, (0, 1), value=1)
        return iter(padded.index_select(-1, self._indices).split_with_sizes(self.sizes, -1))

    def sum_by_unit(self, axes: list[Tensor]) -> Tensor:
        """Sum the values of one vector for each axis over each unit's positions; shape [units]."""
        values = torch.cat(axes)
        self._indices = self._indices.to(values.device)
        return values.new_zeros(self.unit_count + 1).index_add(0, self._indices, values)[:-1]


def _is_scalable_batch_norm(node: Node) -> bool:
    is_exclusive = get_operator_name(node) == "batch_norm" and len(node.users) == 1
    return is_exclusive and get_argument(node, "weight") is not None


def _run_scaled_batch_norm(gate: Tensor, node: Node, values: dict[Node, Any]) -> Tensor:
    """Scale the affine parameters, which saves three passes over the activation in a step."""
    affine = filter(None, (get_argument(node, "weight"), get_argument(node, "bias")))
    return evaluate_node(node, values | {source: values[source] * gate for source in affine})
