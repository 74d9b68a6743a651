"""Select the highest-priority units within a budget, in widths aligned to the runtime's blocks."""

import bisect
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressor.analysis.units import FROZEN, Analysis
from compressor.cost.polynomial import CostPolynomial
from compressor.graph.nodes import get_operator_name

MIN_BUDGET_UTILIZATION = 0.98
MARGINAL_COST_ITERATIONS = 5
MIN_KEEP_MARGIN = 0.3
"""The smallest absolute keep margin in a family that is kept or removed entirely."""


@dataclass(frozen=True)
class BlockSizes:
    """The multiples of channels in which the runtime's kernels compute."""

    convolution: int = 1
    matmul: int = 1

    def halve(self) -> "BlockSizes":
        return BlockSizes(max(self.convolution // 2, 1), max(self.matmul // 2, 1))


class _UnitBlock(NamedTuple):
    """The units from `start` to `end` of one family, in descending order of priority."""

    mean_priority: float
    family: int
    start: int
    end: int


def compute_unit_steps(analysis: Analysis, block_sizes: BlockSizes) -> np.ndarray:
    """Return, for each family, the multiple of units that keeps all its layers' widths aligned."""
    steps = np.ones(len(analysis.families), int)
    for consumer in analysis.trace.consumers:
        is_convolution = "conv" in get_operator_name(consumer.node)
        block_size = block_sizes.convolution if is_convolution else block_sizes.matmul
        for axis in analysis.trace.layouts[consumer.weight]:
            units = analysis.get_units(axis)
            families = analysis.family_by_unit[units[units != FROZEN]]
            for family, count in zip(*np.unique(families, return_counts=True), strict=True):
                channels_per_unit = count // len(analysis.families[family].units)
                step = block_size // math.gcd(block_size, channels_per_unit)
                steps[family] = max(steps[family], step)
    return steps


def compute_minimum_counts(analysis: Analysis, block_sizes: BlockSizes) -> Tensor:
    """Return the fewest units that each family can keep: one step, or zero for a branch."""
    steps = compute_unit_steps(analysis, block_sizes)
    counts = [
        0 if family.kind == "branch" else min(step, len(family.units))
        for family, step in zip(analysis.families, steps, strict=True)
    ]
    return torch.tensor(counts, dtype=torch.float64)


def project_onto_budget(
    analysis: Analysis,
    cost: CostPolynomial,
    priorities: Tensor,
    budget: float,
    block_sizes: BlockSizes,
) -> Tensor:
    """Greedily keep blocks of units in descending order of `priorities` while they fit `budget`.

    `priorities` and the returned boolean mask have shape [unit count]. If even the minimum counts
    exceed `budget`, those are returned.
    """
    sorted_units = [
        family.units[priorities[family.units].argsort(descending=True, stable=True).numpy()]
        for family in analysis.families
    ]
    minimum_counts = compute_minimum_counts(analysis, block_sizes)
    steps = compute_unit_steps(analysis, block_sizes)
    blocks = []
    for family, (units, step) in enumerate(zip(sorted_units, steps, strict=True)):
        family_priorities = priorities.numpy()[units]
        for start in range(int(minimum_counts[family]), len(units), step):
            end = min(start + step, len(units))
            blocks.append(
                _UnitBlock(float(family_priorities[start:end].mean()), family, start, end)
            )
    blocks.sort(key=lambda block: (-round(block.mean_priority, 5), block.start))

    def count_units(block_count: int) -> Tensor:
        counts = minimum_counts.numpy().copy()
        for block in blocks[:block_count]:
            counts[block.family] += block.end - block.start
        return torch.from_numpy(counts)

    fitting_count = bisect.bisect(
        range(1, len(blocks) + 1), budget, key=lambda count: float(cost(count_units(count)))
    )
    counts = count_units(fitting_count)
    for block in blocks[fitting_count:]:  # cheaper blocks may fit in the remaining budget
        if counts[block.family] == block.start:
            counts[block.family] = block.end
            if cost(counts) > budget:
                counts[block.family] = block.start

    is_open = torch.zeros(analysis.unit_count, dtype=torch.bool)
    for units, count in zip(sorted_units, counts.tolist(), strict=True):
        is_open[units[: int(count)]] = True
    return is_open


def project_exactly(
    analysis: Analysis,
    cost: CostPolynomial,
    priorities: Tensor,
    budget: float,
    block_sizes: BlockSizes,
) -> Tensor:
    """As `project_onto_budget`, but halve `block_sizes` until the cost is close to `budget`."""
    while True:
        is_open = project_onto_budget(analysis, cost, priorities, budget, block_sizes)
        is_close = MIN_BUDGET_UTILIZATION * budget <= float(cost.evaluate_units(is_open)) <= budget
        if is_close or block_sizes == BlockSizes():
            return is_open
        block_sizes = block_sizes.halve()


def compute_keep_margins(
    analysis: Analysis, cost: CostPolynomial, scores: Tensor, budget: float, block_sizes: BlockSizes
) -> Tensor:
    """Return each unit's log score per cost, relative to its family's cut-off at `budget`.

    The margin is positive for the units that the projection of `scores` keeps. Gates that are
    initialized from it close in whole blocks, so the projection need not reopen them.
    """
    margins, threshold = _compute_efficiencies(analysis, cost, scores, budget, block_sizes)
    is_open = project_onto_budget(analysis, cost, margins, budget, block_sizes)
    for family in analysis.families:
        values, is_kept = margins[family.units], is_open[family.units]
        if is_kept.all():
            margins[family.units] -= min(threshold, float(values.min()) - MIN_KEEP_MARGIN)
        elif is_kept.any():
            margins[family.units] -= (values[is_kept].min() + values[~is_kept].max()) / 2
        else:
            margins[family.units] -= max(threshold, float(values.max()) + MIN_KEEP_MARGIN)
    return margins


def _compute_efficiencies(
    analysis: Analysis, cost: CostPolynomial, scores: Tensor, budget: float, block_sizes: BlockSizes
) -> tuple[Tensor, float]:
    """Return each unit's log(score / marginal cost), and the lowest such value that fits `budget`.

    Marginal costs are those at the widths that the budget leaves, found by damped fixed-point
    iteration. So a branch costs only what would remain of it.
    """
    minimum_counts, counts = compute_minimum_counts(analysis, block_sizes), cost.family_sizes

    def count_units(units: Tensor) -> Tensor:
        return cost.family_by_unit[units].bincount(minlength=len(counts)).maximum(minimum_counts)

    def count_fitting_units(order: Tensor) -> int:
        prefixes = range(1, len(order))
        return bisect.bisect(prefixes, budget, key=lambda n: float(cost(count_units(order[:n]))))

    for _ in range(MARGINAL_COST_ITERATIONS):
        marginal_costs = cost.compute_marginal_costs(counts)[cost.family_by_unit].clamp_min(
            1e-12 * cost.total
        )
        efficiencies = ((scores.double().nan_to_num() + 1e-30) / marginal_costs).log()
        order = efficiencies.argsort(descending=True)
        fitting_count = count_fitting_units(order)
        # Branches stay open here: the units inside a closed branch would have no cost.
        counts = (counts + count_units(order[:fitting_count]).clamp_min(1)) / 2
    return efficiencies, float(efficiencies[order[fitting_count]])
