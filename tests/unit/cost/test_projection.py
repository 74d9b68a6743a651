"""Projection onto a budget, and the keep margins that initialize the gates."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from compressor.cost.counts import count_macs
from compressor.cost.projection import BlockSizes, compute_keep_margins, project_onto_budget
from tests.support.small_networks import Residual, analyze_module, create_mlp


@pytest.fixture(scope="module")
def analysis():
    return analyze_module(create_mlp(48, 32))


@given(fraction=st.floats(0.2, 1), block_size=st.sampled_from([1, 4, 8]), seed=st.integers(0, 99))
def test_projection_keeps_best_aligned_units_within_budget(analysis, fraction, block_size, seed):
    cost = count_macs(analysis)
    priorities = torch.rand(analysis.unit_count, generator=torch.Generator().manual_seed(seed))
    block_sizes = BlockSizes(matmul=block_size)
    is_open = project_onto_budget(analysis, cost, priorities, fraction * cost.total, block_sizes)
    assert cost.evaluate_units(is_open) <= fraction * cost.total
    for family in analysis.families:
        is_kept = is_open[family.units][priorities[family.units].argsort(descending=True)]
        assert is_kept.sum() % block_size == 0
        assert is_kept[: is_kept.sum()].all()


def test_branch_cost_uses_its_pruned_width():
    blocks = [Residual(nn.Linear(4, n), nn.ReLU(), nn.Linear(n, 4)) for n in (100, 20)]
    analysis = analyze_module(nn.Sequential(*blocks), torch.randn(2, 4))
    wide, narrow = (family.units for family in analysis.families if family.kind != "branch")
    scores = torch.full([analysis.unit_count], 1e-3)
    scores[wide[:5]], scores[narrow] = 4, torch.linspace(0.9, 1.1, 20)
    # At its full width, the wide branch would have a fifth of the narrow one's score per cost.
    scores[list(analysis.branches)] = 20
    cost = count_macs(analysis)
    margins = compute_keep_margins(analysis, cost, scores, cost.total * 20.5 / 120, BlockSizes())
    assert (margins[list(analysis.branches)] > 0).all()
    assert (margins[wide] > 0).sum() == 5
    assert (margins[narrow] > 0).sum() == 15
