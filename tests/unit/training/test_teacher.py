import pytest
import torch
from torch import nn

from compressor.training.precision import Precision
from compressor.training.teacher import Teacher
from tests.support.small_networks import INPUT_WIDTH, analyze_module, create_mlp


class RowFilter(nn.Linear):
    def forward(self, input):
        return super().forward(input)[input[:, 0] > 0]


def test_cached_outputs_equal_model_outputs():
    model, x = create_mlp(8), torch.randn(6, INPUT_WIDTH)
    teacher = Teacher(analyze_module(model).network, Precision(), ["output"], [])
    teacher({"input": x[:3]})
    torch.testing.assert_close(teacher({"input": x.flip(0)})[0]["output"], model(x.flip(0)))
    assert len(teacher.cache) == 6


@pytest.mark.parametrize("is_reproducible", [False, True])
def test_variable_length_outputs_bypass_cache(is_reproducible):
    model, x = RowFilter(INPUT_WIDTH, 3), torch.randn(16, INPUT_WIDTH)
    x[:8, 0], x[8:12, 0] = 1, -1  # The first chunk has as many output rows as examples.
    network = analyze_module(model).network
    teacher = Teacher(network, Precision(), ["output"], [], is_reproducible=is_reproducible)
    for rows in (x[:8], x):
        torch.testing.assert_close(teacher({"input": rows})[0]["output"], model(rows))
