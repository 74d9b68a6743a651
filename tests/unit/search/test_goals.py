"""Calibrating a speed goal when predictions are biased and timings are noisy."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from compressor.analysis.units import Analysis
from compressor.core.measurement_cache import LatencyHistory
from compressor.cost import counts
from compressor.cost.projection import BlockSizes
from compressor.graph.lowering import lower_program
from compressor.search.goals import (
    CALIBRATION_TOLERANCE,
    SpeedGoal,
    describe_frozen_layers,
)
from exporters.capture import capture_model


@pytest.fixture(scope="module")
def dense():
    model = nn.Sequential(nn.Linear(4, 200), nn.ReLU(), nn.Linear(200, 4))
    return Analysis(lower_program(capture_model(model, torch.randn(2, 4))))


def create_speed_goal(dense, speedup, compute_speedup=None):
    total = counts.count_macs(dense).total
    cost_model = SimpleNamespace(
        dense_cost=total,
        block_sizes=BlockSizes(),
        latency_source=SimpleNamespace(history=LatencyHistory()),
        predict_cost=counts.count_macs,
        measure_speedup=lambda _, predicted: compute_speedup(predicted / total),
    )
    return SpeedGoal(cost_model, dense, speedup)


@given(st.dictionaries(st.integers(1, 99), st.floats(1.1, 12), min_size=1, max_size=6))
def test_budget_exceeds_every_cost_that_measured_too_fast(dense, measured):
    goal = create_speed_goal(dense, 4)
    measured = {goal.cost_model.dense_cost * percent / 100: x for percent, x in measured.items()}
    goal.speedups_by_cost |= measured
    if too_fast := [cost for cost, x in measured.items() if x > goal.target_speedup]:
        assert max(too_fast) < goal.budget < goal.cost_model.dense_cost
    else:
        assert goal.budget < min(measured)


def test_calibrated_budget_is_near_target_speedup(dense):
    def compute_saturating_speedup(fraction):
        return 1 / (0.08 + 0.92 * fraction**3)

    goal = create_speed_goal(dense, 5, compute_saturating_speedup)
    budget = goal.calibrate_budget(dense, torch.rand(dense.unit_count))
    assert (
        1
        <= compute_saturating_speedup(budget / goal.cost_model.dense_cost) / goal.target_speedup
        <= CALIBRATION_TOLERANCE
    )


@pytest.mark.parametrize(("keep", "named", "omitted"), [([], "2 (", "0 ("), (["0"], "0 (", "2 (")])
def test_output_layer_is_named_only_if_no_other_is_frozen(dense, keep, named, omitted):
    description = describe_frozen_layers(Analysis(dense.network, keep))
    assert named in description
    assert omitted not in description
