"""The contract of `CostModel`, for each implementation."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from compressor.analysis.units import Analysis
from compressor.core.measurement_cache import LatencyHistory
from compressor.cost.base import COUNTERS, CountModel
from compressor.cost.latency import LatencyModel
from compressor.cost.projection import BlockSizes
from compressor.transforms.cut import cut_network
from tests.support.small_networks import analyze_module


def fit_kernel(kernel, is_int8=False):
    return [
        1e-6,
        1e-8 * kernel.input_width,
        1e-8 * kernel.output_width,
        1e-9 * kernel.input_width * kernel.output_width,
    ]


def create_cost_model(name, dense):
    if name in COUNTERS:
        return CountModel(name, dense, BlockSizes())
    latency_source = SimpleNamespace(
        history=LatencyHistory(),
        get_block_sizes=lambda is_int8: BlockSizes(),
        get_layer_time_fraction=lambda: 0.8,
        fit_kernel=fit_kernel,
    )
    return LatencyModel(dense, latency_source, batch_size=1)


@pytest.mark.parametrize("name", [*COUNTERS, "latency"])
def test_prediction_for_a_mask_equals_cost_of_the_cut_network(name):
    layers = nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Conv2d(16, 8, 3), nn.Flatten(), nn.Linear(32, 4)
    dense = analyze_module(nn.Sequential(*layers), torch.randn(2, 3, 6, 6))
    cost_model = create_cost_model(name, dense)
    cost = cost_model.predict_cost(dense)
    assert cost.total == pytest.approx(cost_model.dense_cost)
    assert (cost.compute_marginal_costs(cost.family_sizes) > 0).all()

    z = (torch.arange(dense.unit_count) % 3 > 0).float()
    expected = cost_model.predict_cost(Analysis(cut_network(dense, z))).total
    assert float(cost.evaluate_units(z)) == pytest.approx(expected)
    assert expected < cost.total
