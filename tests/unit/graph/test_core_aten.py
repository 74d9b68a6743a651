import pytest
import torch
from torch import nn

from compressor.analysis.units import Analysis
from compressor.graph.lowering import lower_program
from exporters.capture import capture_model
from exporters.program import Program

MODELS = {
    "convolutional": lambda: nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(8, 6, 2, 2), nn.GroupNorm(2, 6), nn.AdaptiveAvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(24, 4), nn.LogSoftmax(1)),
    ),
    "linear": lambda: nn.Sequential(
        nn.Linear(8, 12), nn.LayerNorm(12), nn.GELU(), nn.Linear(12, 4, bias=False)
    ),
}


@pytest.mark.parametrize("create_model", MODELS.values(), ids=MODELS)
def test_decomposed_program_has_the_units_of_its_model(create_model):
    model, x = create_model().eval(), torch.randn(2, 3, 8, 8)
    exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    loaded = lower_program(Program.from_exported(exported.run_decompositions(), ["x"]))
    network = lower_program(capture_model(loaded, x))
    torch.testing.assert_close(network(x), model(x))
    assert (
        Analysis(network).unit_count
        == Analysis(lower_program(capture_model(model, x))).unit_count
        > 0
    )
