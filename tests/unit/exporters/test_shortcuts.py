import onnx
import pytest
import torch
from torch import nn

import exporters


class PaddedShortcut(nn.Module):
    def __init__(self, start, steps, padding, fill):
        super().__init__()
        self.start, self.steps, self.padding, self.fill = start, steps, padding, fill
        self.conv = nn.Conv2d(4, 4 + sum(padding), 1)

    def forward(self, x):
        x = x[:, :, self.start :: self.steps[0], :: self.steps[1]]
        return self.conv(x) + nn.functional.pad(x, (0, 0, 0, 0, *self.padding), value=self.fill)


@pytest.mark.parametrize(
    ("start", "steps", "padding", "fill", "pad_count"),
    [(0, (2, 3), (1, 3), 0, 0), (1, (2, 2), (0, 4), 0, 0), (0, (1, 1), (2, 2), 0.5, 1)],
)
def test_zero_channel_padding_becomes_a_convolution(
    tmp_path, start, steps, padding, fill, pad_count
):
    model, path = PaddedShortcut(start, steps, padding, fill), tmp_path / "model.onnx"
    assert exporters.export(model, torch.randn(2, 4, 7, 8), path) < 1e-5
    assert [node.op_type for node in onnx.load(path).graph.node].count("Pad") == pad_count
