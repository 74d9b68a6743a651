import pytest
import torch
from torch import nn

from compressor.cost.counts import count_macs
from compressor.transforms.constant_units import is_reachable_by_constant_units
from tests.support.small_networks import analyze_module


@pytest.mark.parametrize(
    ("fraction", "last_feature", "expected"),
    [(0.5, 0, True), (0.49, 0, False), (0.5, 1, False)],
    ids=["half is constant", "budget too low", "constant in the example only"],
)
def test_only_units_constant_in_every_batch_count(fraction, last_feature, expected):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    model[0].weight.data[::2, :-1] = 0
    example, batch = torch.randn(2, 2, 4)
    example[:, -1], batch[:, -1] = 0, last_feature
    analysis = analyze_module(model, example)
    cost, batches = count_macs(analysis), [{"input": batch}]
    assert (
        is_reachable_by_constant_units(analysis, cost, fraction * cost.total, batches) == expected
    )
