import itertools

import pytest
import torch

from compressor.gates.base import BudgetConstraint
from tests.support.small_networks import PENALTY, create_mlp, create_test_gates


def compute_success_probability(masks):
    return torch.sigmoid(masks @ torch.tensor([2.0, -1.0, 1.0, 0.5]) - 1)


@pytest.mark.parametrize("baseline", [None, 0.6])
@pytest.mark.parametrize("has_budget", [False, True])
def test_policy_gradient_matches_enumeration(has_budget, baseline):
    unit_costs = torch.tensor([1.0, 1.0, 2.5, 2.5])
    target = BudgetConstraint.from_marginal_costs(unit_costs) if has_budget else None
    gates = create_test_gates(create_mlp(2, 2), target, method="decore")
    gates.logits.data = torch.tensor([-1.0, 0.5, 1.5, 0.0])
    p = gates.compute_open_probability()

    masks = torch.tensor(list(itertools.product([0.0, 1.0], repeat=4)))
    probabilities = (masks * p + (1 - masks) * (1 - p)).prod(1)
    success = compute_success_probability(masks)
    expected = torch.zeros(4)
    for layer in gates.layer_indices.unique():  # Each gate maximizes the reward of its own layer.
        is_in_layer = (gates.layer_indices == layer).float()
        if has_budget:  # The multiplier accounts for the reward at the predicted error rate.
            rewards = (1 - masks) @ unit_costs * (success - (baseline or 1))
        else:
            rewards = (1 - masks) @ is_in_layer * (success - PENALTY * (1 - success))
        (gradient,) = torch.autograd.grad(probabilities @ rewards, gates.logits, retain_graph=True)
        expected += is_in_layer * gradient

    gates.mask = (torch.rand(400_000, 4) < p).float()
    correctness = torch.bernoulli(compute_success_probability(gates.mask))
    predicted = baseline and torch.full_like(correctness, baseline)
    estimate = gates.estimate_policy_gradient(correctness, predicted)
    torch.testing.assert_close(estimate, expected, atol=0.008, rtol=0)
    assert expected.abs().max() > 0.1
