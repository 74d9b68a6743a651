import pytest
import torch

from compressor.tasks.regression import RSquared


@pytest.mark.parametrize("shape", [[200], [200, 1], [200, 3]])
def test_r_squared_uses_column_variances_of_scored_targets(shape):
    targets = (torch.randn(shape).exp() + 1e4 * torch.randn(shape[1:])).double()
    predicted = targets + torch.randn(shape)
    expected = 1 - (predicted - targets).square().sum() / (targets - targets.mean(0)).square().sum()
    metric = RSquared(fallback_variance=1e9)
    actual = metric.compute_value(metric.compute_statistics(predicted, targets))
    assert actual == pytest.approx(100 * float(expected), abs=1e-3)


def test_constant_targets_use_fallback_variance():
    metric, targets = RSquared(fallback_variance=4), torch.full([7], 0.3)
    assert metric.compute_value(metric.compute_statistics(targets + 1, targets)) == pytest.approx(
        75
    )
