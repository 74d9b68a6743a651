import pytest
import torch

from compressor.gates.base import BudgetConstraint
from tests.support.small_networks import INPUT_WIDTH, create_mlp, create_test_gates


@pytest.mark.parametrize(("loss_scale", "sampling"), [(1e-4, "shared"), (1e4, "local")])
def test_gates_close_unimportant_units_at_any_loss_scale(loss_scale, sampling):
    model = create_mlp(8)
    model[2].weight.data[:, ::2] *= 0.01
    budget = BudgetConstraint(torch.sum, 4, keep_margins=torch.zeros(8))
    gates = create_test_gates(model, budget, sampling=sampling)
    for step in range(300):
        x = torch.randn(32, INPUT_WIDTH)
        (loss_scale * (gates({"input": x}) - model(x)).square().mean()).backward()
        gates.step((step + 1) / 300)
    assert (gates.compute_test_gates() > 0.5).tolist() == [False, True] * 4
    assert gates.compute_open_probability().sum().item() == pytest.approx(4, rel=0.15)
