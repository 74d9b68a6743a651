import pytest
import torch
from torch import nn

from compressor.analysis.units import Analysis
from compressor.graph.factors import Factors, split_layers, to_matrix
from compressor.graph.lowering import lower_program
from exporters.capture import capture_model


@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": 1}, {"dilation": (2, 1)}])
def test_full_rank_split_is_exact_and_its_rank_is_prunable(options):
    model, x = nn.Sequential(nn.Conv2d(4, 6, (3, 5), **options)), torch.randn(2, 4, 9, 9)
    u, s, v = torch.linalg.svd(to_matrix(model[0].weight.detach()), full_matrices=False)
    split = split_layers(lower_program(capture_model(model, x)), {"conv2d": Factors(u * s, v)})
    torch.testing.assert_close(split(x), model(x))
    assert Analysis(split).unit_count == len(s)


def test_split_keeps_size_constraints():
    network = lower_program(capture_model(nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)))
    network.size_constraints = ("shape['input'][0] <= 8",)
    split = split_layers(network, {"linear": (torch.eye(4), torch.eye(4))})
    assert split.size_constraints == network.size_constraints
