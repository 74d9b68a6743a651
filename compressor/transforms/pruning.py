"""Pruning as a transform. Its choice is a value for each gate, which the gate methods learn."""

from dataclasses import dataclass

from torch import Tensor

from compressor.analysis.units import Analysis
from compressor.graph.network import Network
from compressor.transforms.base import Transform
from compressor.transforms.cut import check_cut, cut_network
from exporters.signature import Inputs


@dataclass(frozen=True)
class GateValues:
    analysis: Analysis
    z: Tensor
    """Shape [unit count]. Units at 0 are removed, and other values scale their weights."""


class Pruning(Transform[Network, GateValues]):
    name = "pruning"

    def apply(self, model: Network, choice: GateValues) -> Network:
        return cut_network(choice.analysis, choice.z)

    def verify(self, model: Network, choice: GateValues, result: Network, inputs: Inputs) -> float:
        return check_cut(choice.analysis, choice.z, result, inputs)
