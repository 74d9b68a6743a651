"""Run a network with one gate for each scalar weight of its layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compressor.analysis.units import Analysis
from compressor.graph.network import Network, NodeValues, Override
from exporters.signature import Inputs


class WeightGatedNetwork:
    """Gate values `z` have shape [gate count]: the flattened tensors of `weights`, concatenated."""

    def __init__(self, analysis: Analysis) -> None:
        self.network = analysis.network
        stored = set(analysis.list_weights())
        layers = dict.fromkeys(consumer.weight for consumer in analysis.trace.consumers)
        self.weights = [
            node for node in layers if node in stored and not analysis.matches_keep_pattern(node)
        ]
        self.gate_count = sum(self.network.get_tensor(node).numel() for node in self.weights)

    def __call__(self, inputs: Inputs, z: Tensor, recorded_values: NodeValues | None = None) -> Any:
        def create_override(gates: Tensor) -> Override:
            return lambda node, _: self.network.get_tensor(node) * gates

        overrides = {node: create_override(gates) for node, gates in self._split_gates(z).items()}
        return self.network.run(inputs, overrides, recorded_values)

    def sum_gated_weights(self, transform: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the element-wise `transform` of each gate's weight; shape [gate count]."""
        tensors = map(self.network.get_tensor, self.weights)
        return torch.cat([transform(weight).flatten() for weight in tensors])

    @torch.no_grad()
    def fold_gates(self, z: Tensor) -> Network:
        """Return a copy of the network whose weights are multiplied by `z`."""
        network = self.network.copy()
        for node, gates in self._split_gates(z).items():
            network.get_tensor(node).mul_(gates)
        return network

    def _split_gates(self, z: Tensor) -> dict[Node, Tensor]:
        tensors = [self.network.get_tensor(node) for node in self.weights]
        parts = z.split([x.numel() for x in tensors])
        shaped = [part.view(x.shape).to(x) for part, x in zip(parts, tensors, strict=True)]
        return dict(zip(self.weights, shaped, strict=True))
