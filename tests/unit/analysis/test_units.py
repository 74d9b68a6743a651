import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compressor.analysis.reasons import FrozenCause
from compressor.analysis.units import Analysis
from compressor.cost import counts
from compressor.cost.projection import BlockSizes, project_exactly, project_onto_budget
from compressor.transforms.cut import cut_network
from tests.support import blocks, patterns
from tests.support.small_networks import analyze_module


@pytest.fixture(scope="module")
def lenet():
    return analyze_module(patterns.LeNet(), torch.randn(2, 1, 28, 28))


@pytest.fixture(scope="module")
def mixed_model():
    image = ["nested residual", "depthwise", "transposed, two groups"]
    tokens = ["fused attention", "einsum, two summed labels", "gru cell"]
    return analyze_module(*blocks.assemble_model(image, tokens))


def test_families_and_counts_of_lenet(lenet):
    widths = [(family.name, len(family.units)) for family in lenet.families]
    assert widths == [("conv1", 20), ("conv2", 50), ("fc1", 500)]
    assert lenet.list_frozen_layers() == {"fc2": "it is an output of the model"}
    assert lenet.list_frozen_reasons()["fc2"].cause is FrozenCause.MODEL_OUTPUT
    expected_macs = 24 * 24 * 25 * 20 + 8 * 8 * 25 * 20 * 50 + 800 * 500 + 5000
    assert counts.count_macs(lenet).total == expected_macs
    assert counts.count_parameters(lenet).total == 431_080


def test_keep_pattern_freezes_inputs_and_outputs_of_layer():
    analysis = analyze_module(patterns.LeNet(), torch.randn(2, 1, 28, 28), keep=["conv2"])
    assert [family.name for family in analysis.families] == ["fc1"]
    assert analysis.list_frozen_reasons()["conv1"].cause is FrozenCause.KEEP_PATTERN


@settings(max_examples=20)
@given(
    st.floats(0.2, 0.9),
    st.sampled_from([counts.count_macs, counts.count_parameters]),
    st.integers(0, 99),
)
def test_predicted_cost_equals_cost_of_cut_network(mixed_model, fraction, count, seed):
    cost, priorities = (
        count(mixed_model),
        torch.rand(mixed_model.unit_count, generator=torch.manual_seed(seed)),
    )
    is_open = project_onto_budget(
        mixed_model, cost, priorities, fraction * cost.total, BlockSizes()
    )
    actual = count(Analysis(cut_network(mixed_model, is_open.float()))).total
    assert actual == pytest.approx(float(cost.evaluate_units(is_open)))
    assert actual <= fraction * cost.total


@settings(max_examples=20)
@given(st.floats(0.1, 0.9), st.sampled_from([counts.count_macs, counts.count_parameters]))
def test_counted_budget_is_met_within_three_percent(lenet, fraction, count):
    cost, priorities = count(lenet), torch.randn(lenet.unit_count, generator=torch.manual_seed(0))
    is_open = project_exactly(lenet, cost, priorities, fraction * cost.total, BlockSizes(16, 16))
    assert 0.97 * fraction <= cost.evaluate_units(is_open) / cost.total <= fraction


def test_projection_keeps_highest_ranked_units_in_aligned_widths(lenet):
    cost, priorities = counts.count_macs(lenet), torch.rand(lenet.unit_count)
    is_open = project_onto_budget(lenet, cost, priorities, cost.total / 3, BlockSizes(8, 16))
    for family, block in zip(lenet.families, (8, 8, 16), strict=True):
        kept, family_priorities = is_open[family.units], priorities[family.units]
        assert kept.sum() % block == 0
        assert family_priorities[kept].min() > family_priorities[~kept].max()
