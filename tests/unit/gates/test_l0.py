import pytest
import torch

from compressor.cost import counts
from tests.support.small_networks import PENALTY, create_mlp, create_test_gates


@pytest.mark.parametrize("shape", [{}, {"beta": 0.3, "gamma": -0.4, "zeta": 1.5}])
def test_sample_frequency_matches_open_probability(shape):
    gates = create_test_gates(create_mlp(4), **shape)
    gates.logits.data = torch.tensor([-3.0, -1.0, 0.0, 2.0])
    frequency = (gates.sample_gates(torch.rand(100_000, 4)) > 0).float().mean(0)
    torch.testing.assert_close(frequency, gates.compute_open_probability(), atol=0.006, rtol=0)


@pytest.mark.parametrize(("test_gate", "threshold"), [("paper", -2.398), ("median", -1.599)])
def test_deterministic_gates_close_at_published_thresholds(test_gate, threshold):
    gates = create_test_gates(create_mlp(2), test_gate=test_gate)
    gates.logits.data = threshold + torch.tensor([-0.002, 0.002])
    assert (gates.compute_test_gates() > 0).tolist() == [False, True]


def test_penalty_and_expected_macs_equal_sample_means():
    model = create_mlp(4)
    gates = create_test_gates(model, weight_decay=0.5)
    gates.logits.data = torch.tensor([-3.0, -1.0, 0.0, 2.0])
    is_open = (gates.sample_gates(torch.rand(200_000, 4)) > 0).float()
    penalty = is_open @ (PENALTY + 0.25 * model[2].weight.square()).sum(0)
    assert gates.compute_method_loss(None, []).item() == pytest.approx(
        penalty.mean().item(), rel=0.01
    )
    macs = counts.count_macs(gates.gated_network.analysis).evaluate_units(
        gates.compute_open_probability()
    )
    assert macs.item() == pytest.approx(21 * is_open.sum(1).mean().item(), rel=0.01)
