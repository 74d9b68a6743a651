"""Size and speed goals: a cost model, a budget, and the selection of units within that budget."""

import math
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from compressor.analysis.reasons import FrozenCause
from compressor.analysis.units import Analysis
from compressor.core.memory import reclaim_memory
from compressor.core.settings import Settings
from compressor.cost.base import COUNTERS, CostModel, CountModel
from compressor.cost.latency import LatencyModel
from compressor.cost.polynomial import CostPolynomial
from compressor.cost.profiler import LatencySource
from compressor.cost.projection import (
    BlockSizes,
    compute_keep_margins,
    compute_minimum_counts,
    project_exactly,
    project_onto_budget,
)
from compressor.transforms.cut import cut_network
from exporters.errors import InputError

SPEED_WINDOW = (1.03, 1.10)
"""A cut is accepted between these multiples of the requested speed-up, as timings are noisy."""
MAX_CALIBRATIONS, MAX_CONFIRMATIONS = 3, 6
CALIBRATION_TOLERANCE = 1.25
"""Calibration stops once a measured speed-up is within this factor of the target."""
MAX_EXPONENT = 1.3
"""The largest k in latency ∝ cost^k when extrapolating below the cheapest measurement."""


class Goal(Protocol):
    """An upper limit on a cost."""

    block_sizes: BlockSizes

    @property
    def cost_model(self) -> CostModel: ...

    @property
    def budget(self) -> float:
        """The limit, in the units of `cost_model`."""

    def calibrate_budget(self, analysis: Analysis, scores: Tensor) -> float:
        """Return the budget, tested on the cut that `scores` of shape (units,) imply."""

    def select_final_units(self, analysis: Analysis, priorities: Tensor) -> Tensor:
        """Return the mask of units that remain, preferring high `priorities` of shape (units,)."""


def require_prunable_units(dense: Analysis) -> None:
    if not dense.unit_count:
        raise InputError(
            f"nothing can be cut, so 1× is all that is reachable: {describe_frozen_layers(dense)}"
        )


def describe_frozen_layers(analysis: Analysis) -> str:
    """Explain what limits the size. Output layers are named only if no other layer is frozen."""
    frozen = analysis.list_frozen_reasons()
    inner = {name: x for name, x in frozen.items() if x.cause is not FrozenCause.MODEL_OUTPUT}
    descriptions = [f"{name} ({reason.description})" for name, reason in (inner or frozen).items()]
    more = f" and {len(descriptions) - 3} more" if len(descriptions) > 3 else ""
    rest = (
        "every other layer keeps a minimum width"
        if analysis.unit_count
        else "no other layer is left"
    )
    return f"frozen are {', '.join(descriptions[:3]) or 'no layers'}{more}, and {rest}"


class CountGoal:
    """Keep at most `fraction` of the user's model's MACs or parameters."""

    def __init__(self, cost_model: CountModel, dense: Analysis, fraction: float) -> None:
        self.cost_model, self.block_sizes = cost_model, cost_model.block_sizes
        cost, total = cost_model.predict_cost(dense), cost_model.dense_cost
        self.budget = fraction * total
        if (minimum_cost := float(cost(compute_minimum_counts(dense, BlockSizes())))) > self.budget:
            raise InputError(
                f"--{cost_model.name} {fraction:g} is out of reach; "
                f"{minimum_cost / total:.3g} is reachable: {describe_frozen_layers(dense)}"
            )
        # If the minimum cost were close to the budget, the gates could not influence the result.
        while (
            self.block_sizes != BlockSizes()
            and cost(compute_minimum_counts(dense, self.block_sizes)) > self.budget / 2
        ):
            self.block_sizes = self.block_sizes.halve()

    def calibrate_budget(self, analysis: Analysis, scores: Tensor) -> float:
        return self.budget  # counts are exact

    def select_final_units(self, analysis: Analysis, priorities: Tensor) -> Tensor:
        return project_exactly(
            analysis,
            self.cost_model.predict_cost(analysis),
            priorities,
            self.budget,
            self.block_sizes,
        )


class SpeedGoal:
    """Reach a measured `speedup`. Each timing of a cut network corrects the predicted budget."""

    def __init__(self, cost_model: LatencyModel, dense: Analysis, speedup: float) -> None:
        self.cost_model, self.speedup = cost_model, speedup
        self.block_sizes = block_sizes = cost_model.block_sizes
        self.target_speedup = speedup * math.sqrt(math.prod(SPEED_WINDOW))
        cost, total = self.cost_model.predict_cost(dense), cost_model.dense_cost
        self.speedups_by_cost = cost_model.latency_source.history.speedups_by_cost
        self.speedups_by_cost.setdefault(total, 1.0)

        # Within a factor of 2, the prediction cannot determine whether the goal is reachable.
        if total / cost(compute_minimum_counts(dense, block_sizes)) < 2 * self.speedup:
            smallest = project_onto_budget(
                dense, cost, torch.zeros(dense.unit_count), 0, block_sizes
            )
            reachable = self._measure_speedup(dense, cost, smallest)
            if reachable <= 2 * self.speedup:  # a distant point would distort the interpolation
                self.speedups_by_cost[float(cost.evaluate_units(smallest))] = reachable
            if reachable < self.speedup:
                raise InputError(
                    f"--speedup {self.speedup:g} is out of reach; the narrowest model measures "
                    f"{reachable:.2f}×: {describe_frozen_layers(dense)}"
                )

    @property
    def budget(self) -> float:
        """Interpolate the measured latencies over the predicted costs, on log-log axes."""
        costs, times = np.log(sorted((cost, 1 / x) for cost, x in self.speedups_by_cost.items())).T
        target = -math.log(self.target_speedup)
        if (times <= target).any():
            # Noise can make timings non-monotonic, so use the costliest that is fast enough.
            last = np.flatnonzero(times <= target)[-1]
            return math.exp(np.interp(target, times[last:][:2], costs[last:][:2]))
        exponent = np.clip(np.ptp(times) / (np.ptp(costs) + 1e-9), 1, MAX_EXPONENT)
        return math.exp(costs[0] + (target - times[0]) / exponent)

    def calibrate_budget(self, analysis: Analysis, scores: Tensor) -> float:
        """Time trial cuts, as small models fit the CPU cache and are faster than predicted."""
        cost = self.cost_model.predict_cost(analysis)
        for _ in range(MAX_CALIBRATIONS):
            priorities = compute_keep_margins(analysis, cost, scores, self.budget, self.block_sizes)
            is_open = project_onto_budget(analysis, cost, priorities, self.budget, self.block_sizes)
            speedup = self._measure_speedup(analysis, cost, is_open)
            self.speedups_by_cost[float(cost.evaluate_units(is_open))] = speedup
            ratio = speedup / self.target_speedup
            if max(ratio, 1 / ratio) <= CALIBRATION_TOLERANCE:
                break
        return self.budget

    def select_final_units(self, analysis: Analysis, priorities: Tensor) -> Tensor:
        """Export and time candidates, so that recovery starts from one with the requested speed."""
        cost, budget = self.cost_model.predict_cost(analysis), self.budget
        low, high = (self.speedup * bound for bound in SPEED_WINDOW)
        candidates: dict[float, tuple[float, Tensor]] = {}
        for _ in range(3 * MAX_CONFIRMATIONS):
            is_open = project_onto_budget(analysis, cost, priorities, budget, self.block_sizes)
            predicted = float(cost.evaluate_units(is_open))
            if predicted in candidates:  # the same widths again: move to the adjacent ones
                budget *= 0.96 if candidates[predicted][0] < low else 1.04
                continue
            speedup = self._measure_speedup(analysis, cost, is_open)
            self.speedups_by_cost[predicted] = speedup
            candidates[predicted] = speedup, is_open
            if low <= speedup <= high or len(candidates) == MAX_CONFIRMATIONS:
                break
            budget = self.budget

        fast_enough = [pair for pair in candidates.values() if pair[0] >= self.speedup]
        nearest = min(
            fast_enough, key=lambda pair: abs(pair[0] - self.target_speedup), default=None
        )
        speedup, is_open = nearest or max(candidates.values(), key=lambda pair: pair[0])
        self.cost_model.latency_source.record_final_speedup(speedup)
        return is_open

    def _measure_speedup(self, analysis: Analysis, cost: CostPolynomial, is_open: Tensor) -> float:
        reclaim_memory(analysis.network)
        network = cut_network(analysis, is_open.float())
        return self.cost_model.measure_speedup(network, float(cost.evaluate_units(is_open)))


def create_size_goals(
    original: Analysis, dense: Analysis, latency_source: LatencySource, settings: Settings
) -> list[Goal]:
    """Return one goal for each size, relative to `original`. Pruning starts from `dense`."""
    name, value = settings.goal.primary
    if name in COUNTERS:
        return [
            CountGoal(CountModel(name, original, latency_source.get_block_sizes()), dense, value)
        ]
    cost_model = LatencyModel(original, latency_source, settings.deployment.batch)
    return [SpeedGoal(cost_model, dense, speedup) for speedup in settings.goal.speedups]
