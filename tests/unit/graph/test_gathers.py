import torch
from torch import nn

from compressor.analysis.units import Analysis
from compressor.graph.gathers import insert_gathers, remove_identity_gathers
from compressor.graph.lowering import lower_program
from exporters.capture import capture_model


def test_gather_makes_input_features_prunable_and_identity_gather_is_removed():
    model, x = nn.Sequential(nn.Linear(6, 3)), torch.randn(2, 6)
    network = lower_program(capture_model(model, x))
    gathered = insert_gathers(network, Analysis(network).find_flattened_input_layers(frozen=True))
    torch.testing.assert_close(gathered(x), model(x))
    assert (Analysis(network).unit_count, Analysis(gathered).unit_count) == (0, 6)
    assert len(remove_identity_gathers(gathered).graph.nodes) == len(network.graph.nodes)
