import math

import pytest
import torch
import torch.nn.functional as F

from compressor.training.vid import VARIANCE_FLOOR, InformationBound


def test_variance_converges_to_noise_variance_or_floor():
    bound, mixing = InformationBound(learns_variance=True), torch.randn(6, 4)
    noise = torch.tensor([0.0, 0.1, 0.5, 2.0])
    for step in range(400):
        student = torch.randn(1024, 6)
        scale = 3 if step < 20 else 1  # Makes the initial estimate wrong.
        updates = []
        bound(student, student @ mixing + scale * noise.sqrt() * torch.randn(1024, 4), updates)
        for update in updates:
            update()
    torch.testing.assert_close(bound.variance, noise.clamp_min(VARIANCE_FLOOR), rtol=0.06, atol=0)


def test_unit_variance_gives_mean_squared_error():
    student, teacher = torch.randn(500, 6), torch.randn(500, 4)
    teacher += student[:, :4]
    fitted = student @ torch.linalg.lstsq(student, teacher).solution
    loss = InformationBound(learns_variance=False)(student, teacher, [])
    assert loss.item() == pytest.approx(F.mse_loss(fitted, teacher).item() / 2, rel=1e-4)


def test_bound_equals_gaussian_negative_log_likelihood():
    bound, student, teacher = InformationBound(True), torch.randn(500, 6), torch.randn(500, 4)
    loss = bound(student, teacher, []).item() + math.log(2 * math.pi) / 2
    normal = torch.distributions.Normal(bound.regression.predict(student), bound.variance.sqrt())
    assert loss == pytest.approx(-normal.log_prob(teacher).mean().item(), rel=1e-4)
