"""A network's cost as a differentiable function of the number of units that each family keeps."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from compressor.analysis.slots import Axis
from compressor.analysis.units import FROZEN, Analysis


@dataclass(frozen=True)
class CostTerm:
    """A cost of `amount` at the current widths.

    It is proportional to the kept fraction of each of `axes`, and zero once a branch that
    contains `node` is removed.
    """

    node: Node
    amount: float
    axes: list[Axis]


class CostPolynomial:
    """Σ amount × Π factor, where each factor is the kept fraction of one axis or branch.

    A factor is linear in the families' unit counts. The sparse matrix of that map is stored as
    the three vectors `factor_indices`, `family_indices` and `coefficients`.
    """

    def __init__(self, analysis: Analysis, terms: Iterable[CostTerm]) -> None:
        self.family_by_unit = torch.from_numpy(analysis.family_by_unit)
        self.family_sizes = torch.tensor(
            [len(f.units) for f in analysis.families], dtype=torch.float64
        )
        enclosing_branches = defaultdict(list)
        for unit, branch in analysis.branches.items():
            for node in (*branch.nodes, branch.join):
                enclosing_branches[node].append(np.array([unit]))

        factors: dict[bytes, int] = {b"": 0}  # factor 0 is the constant 1
        entries: list[tuple[int, int, float]] = []

        def get_factor(units: np.ndarray) -> int:
            prunable = units[units != FROZEN]
            key = units.tobytes() if len(prunable) else b""
            if key not in factors:
                factors[key] = index = len(factors)
                families, counts = np.unique(analysis.family_by_unit[prunable], return_counts=True)
                for family, count in zip(families, counts, strict=True):
                    entries.append((index, family, count / len(units)))
            return factors[key]

        amounts, rows = [], []
        self._amount_by_node: dict[Node, float] = defaultdict(float)
        for term in terms:
            axes = [*map(analysis.get_units, term.axes), *enclosing_branches[term.node]]
            rows.append([factor for factor in map(get_factor, axes) if factor])
            amounts.append(term.amount)
            self._amount_by_node[term.node] += term.amount

        table = torch.tensor(entries, dtype=torch.float64).reshape(-1, 3)
        self.factor_indices, self.family_indices = table[:, 0].long(), table[:, 1].long()
        self.coefficients, self.factor_count = table[:, 2], len(factors)
        self.amounts = torch.tensor(amounts, dtype=torch.float64)
        degree = max(map(len, rows), default=0)
        padded = [row + [0] * (degree - len(row)) for row in rows]
        self.term_factors = torch.tensor(padded, dtype=torch.long).reshape(len(rows), degree)
        self.total = float(self.amounts.sum())
        self._by_device: dict[torch.device, CostPolynomial] = {}

    def __call__(self, counts: Tensor) -> Tensor:
        """Return the scalar cost, for `counts` of shape [family count]."""
        removed = self.coefficients * (1 - counts / self.family_sizes).index_select(
            0, self.family_indices
        )
        kept = self.family_sizes.new_ones(self.factor_count).index_add(
            0, self.factor_indices, -removed
        )
        factors = kept.index_select(0, self.term_factors.flatten()).view_as(self.term_factors)
        # The backward pass of `prod` would read from the device whether any factor is zero.
        return reduce(torch.mul, factors.unbind(1), self.amounts).sum()

    def get_layer_cost(self, layer: Node) -> float:
        """Return the cost of `layer` and its weights at the current widths."""
        weights = [node for node in layer.all_input_nodes if node.op == "get_attr"]
        return sum(self._amount_by_node[node] for node in (layer, *weights))

    def evaluate_units(self, is_open: Tensor) -> Tensor:
        """Return the cost, for a mask or probabilities `is_open` of shape [unit count]."""
        if is_open.device not in self._by_device:
            self._by_device[is_open.device] = self.to(is_open.device)
        local = self._by_device[is_open.device]
        return local(
            torch.zeros_like(local.family_sizes).index_add(
                0, local.family_by_unit, is_open.double()
            )
        )

    def compute_marginal_costs(self, counts: Tensor) -> Tensor:
        """Return, for each family, the saving from removing one unit at `counts`."""
        with torch.enable_grad():
            counts = counts.clone().requires_grad_()
            return torch.autograd.grad(self(counts), counts)[0]

    def to(self, device: torch.device | str) -> "CostPolynomial":
        """Return a copy whose tensors are on `device`."""
        moved = copy.copy(self)
        vars(moved).update({k: v.to(device) for k, v in vars(self).items() if torch.is_tensor(v)})
        return moved
