"""The interface of a cost model, and its implementation for costs that can be counted."""

from collections.abc import Callable
from typing import Protocol

from compressor.analysis.units import Analysis
from compressor.cost.counts import count_macs, count_parameters
from compressor.cost.polynomial import CostPolynomial
from compressor.cost.projection import BlockSizes

COUNTERS: dict[str, Callable[[Analysis], CostPolynomial]] = {
    "macs": count_macs,
    "params": count_parameters,
}
"""By the name of the goal option."""


class CostModel(Protocol):
    """Predicts the cost of a network, and of every network that pruning can make of it."""

    dense_cost: float
    """The cost of the user's model, to which goals are relative."""
    block_sizes: BlockSizes
    """The multiples of channels at which the predictions hold."""

    def predict_cost(self, analysis: Analysis) -> CostPolynomial: ...


class CountModel:
    """The exact number of MACs or parameters, as selected by `name` from `COUNTERS`."""

    def __init__(self, name: str, dense: Analysis, block_sizes: BlockSizes) -> None:
        self.name, self.block_sizes = name, block_sizes
        self.dense_cost = self.predict_cost(dense).total

    def predict_cost(self, analysis: Analysis) -> CostPolynomial:
        return COUNTERS[self.name](analysis)
