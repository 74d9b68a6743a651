import pytest
import torch
from torch import nn

from compressor.training.importance import (
    REFERENCE_USES,
    compute_recovery_factors,
    estimate_importance,
)
from compressor.transforms.cut import cut_network
from compressor.transforms.refit import create_refitter
from tests.support.small_networks import INPUT_WIDTH, Residual, analyze_module, create_mlp
from tests.support.transform_contexts import create_objective


def test_duplicate_unit_scores_lowest_and_refit_replaces_it():
    model = create_mlp(8)
    model[0].weight.data[1], model[0].bias.data[1] = model[0].weight[0], model[0].bias[0]
    analysis, x = analyze_module(model), torch.randn(2000, INPUT_WIDTH)
    objective = create_objective()
    statistics = estimate_importance(analysis, objective, [{"input": x}])
    is_open = statistics.scores > statistics.scores.min()
    assert is_open[:2].sum() == 1

    pruned = cut_network(analysis, is_open.float())
    refitted = create_refitter(analysis, is_open, statistics.moments)(torch.ones(8))
    assert (refitted(x) - model(x)).norm() < (pruned(x) - model(x)).norm() / 20


def test_recovery_factor_decreases_with_pixel_count():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 4, 4), nn.Flatten(), nn.Linear(64, 2))
    factors = compute_recovery_factors(analyze_module(model, torch.randn(2, 3, 16, 16)))
    expected = [(1 + use_count / REFERENCE_USES) ** -0.5 for use_count in (16 * 16, 4 * 4, 1)]
    assert list(factors.values()) == pytest.approx(expected)


def test_branch_with_canceling_channels_scores_their_sum():
    first, _, last = model = Residual(nn.Linear(4, 2), nn.ReLU(), nn.Linear(2, 4, bias=False))
    first.weight.data, first.bias.data = torch.ones(2, 4), torch.zeros(2)
    last.weight.data = torch.tensor([[1.0, -1.0]] * 4)
    analysis = analyze_module(model, torch.randn(2, 4))
    batches = [{"input": torch.randn(500, 4)}]
    scores = estimate_importance(analysis, create_objective(), batches).scores
    (branch,) = analysis.branches
    channel_sum = float(scores.sum() - scores[branch])
    assert channel_sum > 0
    assert float(scores[branch]) == pytest.approx(channel_sum, rel=1e-4)
